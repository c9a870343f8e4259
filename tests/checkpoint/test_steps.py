import re
from pathlib import Path

import modelkit._checkpoint

STEPS = ["read", "match", "plan", "apply", "load", "internal"]


def test_no_step_imports_a_later_one():
    root = Path(modelkit._checkpoint.__file__).parent
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        later = STEPS[STEPS.index(own) + 1 :] if own in STEPS else STEPS
        assert not {*re.findall(r"modelkit\._checkpoint\.(\w+)", path.read_text())} & {*later}, path
