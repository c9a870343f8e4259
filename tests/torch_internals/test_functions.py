import torch
import torch.nn.functional as F

from modelkit._torch.functions import op_name


def test_only_torchs_own_ops_have_a_name():
    aten = torch.ops.aten
    for op in torch.add, torch.Tensor.add, aten.add, aten.add.Tensor:
        assert op_name(op) == "add"
    assert (op_name(F.normalize), op_name(F.linear)) == ("normalize", "linear")

    @torch.library.custom_op("modelkit_test::softmax", mutates_args=())
    def softmax(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def normalize(x):
        return x

    custom = torch.ops.modelkit_test.softmax
    assert op_name(custom) == op_name(custom.default) == op_name(normalize) == ""
