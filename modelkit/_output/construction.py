"""The ways an output gets its values: from keywords, from a mapping or pairs, or from a pickle."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

from modelkit._output.annotations import is_annotated_as
from modelkit._output.data_parallel import check_no_string_was_lost
from modelkit._output.post_init import check_safe_to_repeat
from modelkit._output.storage import FieldNames, assign, describe_unknown, layout_of


class _Unset:
    """Marks an argument that was not passed. torch.compile cannot trace `MISSING` as a default."""


def make_init(cls: Any, layout: FieldNames) -> Callable[..., None]:
    """Generate a class's `__init__`, which is fastest when all required fields come by keyword.

    Any other call goes through `_bind`, which repeats it with keywords. The generated code's own
    names start with two underscores. No field can clash with those, because Python mangles such a
    name in a class body.
    """
    declared: dict[str, Field[Any]] = cls.__dataclass_fields__
    closure: dict[str, Any] = {"__dict": dict, "__unset": _Unset, "__bind": _bind}
    irregular = " or ".join(["__args", *(f"{name} is __unset" for name in layout.required)])
    passed = ", ".join(f"{name!r}: {name}" for name in layout.arguments)
    body = [
        f"if {irregular}: return __bind(__self, __args, {{{passed}}})",
        "__attributes = __self.__dict__",
    ]
    for name, field in declared.items():
        # dict.setdefault is the fastest way to add an item without calling our __setitem__. A
        # single dict.update for all fields would be faster still, but torch 2.8 cannot compile it.
        store = f"__attributes[{name!r}] = __dict.setdefault(__self, {name!r}, {name})"
        is_argument = name in layout.arguments
        if name in layout.optional:
            # An optional field that is None is not stored: reading it finds the class's default.
            if is_argument:
                body.append(f"if {name} is not __unset and {name} is not None: {store}")
        elif name in layout.required:
            body.append(store)
        elif has_default(field) and (is_argument or name in layout.derived):
            is_constant = field.default is not MISSING
            closure[f"__default_{name}"] = field.default if is_constant else field.default_factory
            default = f"{name} = __default_{name}" + ("" if is_constant else "()")
            body.append(f"if {name} is __unset: {default}" if is_argument else default)
            if name in layout.fields:
                body.append(store)
    if hasattr(cls, "__post_init__"):
        init_vars = [name for name in layout.arguments if name not in layout.fields]
        body.append(f"__self.__post_init__({', '.join(init_vars)})")
    if layout.derived or hasattr(cls, "__post_init__"):
        closure["__sync_keys"] = _sync_keys
        body.append("__sync_keys(__self)")

    keywords = "".join(f", {name}=__unset" for name in layout.arguments)
    source = [
        f"def make({', '.join(closure)}):",
        f" def __init__(__self, /, *__args{keywords}):",
        *(f"  {line}" for line in body),
        " return __init__",
    ]
    scope: dict[str, Any] = {}
    # torch.compile looks a function's globals up by module name, so they must be a real module's.
    exec(compile("\n".join(source), f"<{cls.__qualname__}.__init__>", "exec"), globals(), scope)
    init = scope["make"](**closure)
    init.__qualname__ = f"{cls.__qualname__}.__init__"
    init.__signature__ = _signature(declared, layout)
    return init  # type: ignore[no-any-return]


def has_default(field: Field[Any]) -> bool:
    return field.default is not MISSING or field.default_factory is not MISSING


def _signature(declared: dict[str, Field[Any]], layout: FieldNames) -> inspect.Signature:
    """The dataclass-style signature that `help` and editors show."""
    parameter = inspect.Parameter
    parameters = [parameter("__self", parameter.POSITIONAL_ONLY)]
    by_keyword = [name for name in layout.arguments if name not in layout.positional]
    keyword_only = after_default = False
    for name in [*layout.positional, *by_keyword]:
        field = declared[name]
        required = name in layout.required
        # A signature cannot show a required positional parameter after one with a default.
        keyword_only |= name in by_keyword or (required and after_default)
        after_default |= not required
        kind = parameter.KEYWORD_ONLY if keyword_only else parameter.POSITIONAL_OR_KEYWORD
        shown = _Unset if field.default is MISSING else field.default
        default = parameter.empty if required else shown
        parameters.append(parameter(name, kind, default=default, annotation=field.type))
    return inspect.Signature(parameters)


def _bind(output: Any, args: tuple[Any, ...], passed: dict[str, Any]) -> None:
    """Turn positional arguments into keywords, and call `__init__` again with those."""
    keywords = {name: value for name, value in passed.items() if value is not _Unset}
    is_packed = len(args) == 1 and _holds_the_fields(output, args[0])
    given = _read_fields(output, args[0]) if is_packed else _name_args(output, args, keywords)
    given.update(keywords)
    missing = [name for name in layout_of(output).required if name not in given]
    if missing:
        advice = _keyword_advice(output) if is_packed else f"Pass {missing[0]}=... as well."
        raise TypeError(f"{_describe_missing(output, missing)} {advice}")
    if is_packed and hasattr(output, "__post_init__"):
        check_safe_to_repeat(type(output), given, _build)
    _initialise(output, given)


def _build(cls: Any, values: dict[str, Any]) -> Any:
    output = dict.__new__(cls)
    _initialise(output, values)
    return output


def _initialise(output: Any, values: dict[str, Any]) -> None:
    derived = [name for name in layout_of(output).derived if name in values]
    type(output).__init__(output, **{name: values[name] for name in values if name not in derived})
    # Values that were given for init=False fields replace those that __post_init__ computed,
    # because a library that rebuilds an output may have moved them to a device or gathered them.
    for name in derived:
        assign(output, name, values[name])


def _name_args(output: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    names = layout_of(output).positional
    if len(args) > len(names):
        raise TypeError(
            f"{type(output).__name__} takes at most {len(names)} fields by position, but got "
            f"{len(args)}. Pass the fields by keyword."
        )
    given = {names[index]: value for index, value in enumerate(args)}
    for name in given:
        if name in keywords:
            raise TypeError(
                f"{type(output).__name__} got {name!r} both by position and by keyword. "
                "Pass it once."
            )
    return given


def _is_pair(item: object) -> bool:
    return isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str)


def _holds_the_fields(output: Any, value: object) -> bool:
    """Whether a lone positional argument gives all the fields, and is not the first one's value."""
    positional = layout_of(output).positional
    if positional and isinstance(value, Mapping) and type(value) is not dict:
        return not is_annotated_as(type(output), positional[0], type(value))
    if isinstance(value, (Mapping, ItemsView, Iterator)):
        return True
    return isinstance(value, Sequence) and len(value) > 0 and all(_is_pair(item) for item in value)


def _items(source: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
    # torch 2.8 cannot compile is_dataclass on OrderedDict itself.
    is_subclass = isinstance(source, OrderedDict) and type(source) is not OrderedDict
    if not (is_subclass and is_dataclass(source)):
        return source.items()
    # In transformers' and diffusers' outputs, `output.x = value` may leave `output["x"]` stale, so
    # the attributes are read too.
    items = dict(source.items())
    for field in fields(source):
        value = getattr(source, field.name)
        if value is not None or field.name in items:
            items[field.name] = value
    return items.items()


def _read_fields(output: Any, source: Any) -> dict[str, Any]:
    layout = layout_of(output)
    is_mapping = isinstance(source, Mapping)
    given = {}
    for item in _items(source) if is_mapping else source:
        if not is_mapping and not _is_pair(item):
            raise TypeError(
                f"{type(output).__name__} expected (name, value) pairs, but got an item of type "
                f"{type(item).__name__}. {_keyword_advice(output)}"
            )
        name, value = item
        if name not in layout.arguments and name not in layout.derived:
            raise TypeError(f"{describe_unknown(output, name)} {_keyword_advice(output)}")
        given[name] = value
    check_no_string_was_lost(output, source, given)
    return given


def _keyword_advice(output: Any) -> str:
    layout = layout_of(output)
    if not layout.arguments:
        return "Declare the fields in a subclass, as annotations."
    return (
        "A lone positional mapping, iterator or sequence of pairs is read as the fields. If it "
        "is one field's value, pass it by keyword: "
        f"{type(output).__name__}({(layout.positional or layout.arguments)[0]}=value)."
    )


def _describe_missing(output: Any, names: list[str]) -> str:
    listed = ", ".join(repr(name) for name in names)
    return f"{type(output).__name__} is missing required field{'s' * (len(names) > 1)} {listed}."


def _sync_keys(output: Any) -> None:
    """Make keys of the attributes that `__post_init__` set, even through `object.__setattr__`."""
    for name in layout_of(output).fields:
        if getattr(output, name, MISSING) is MISSING:
            raise TypeError(
                f"{_describe_missing(output, [name])} A field with init=False needs a default, or "
                "a value from __post_init__."
            )
        assign(output, name, getattr(output, name))


def restore(output: Any, values: Mapping[str, Any]) -> None:
    """Give a blank instance stored values as they are, without running `__post_init__`.

    The class may have changed since they were stored. A field that it has gained takes its
    default; any other difference would lose or invent a value, and is an error.
    """
    layout = layout_of(output)
    for name in values:
        if name not in layout.fields:
            raise TypeError(
                f"{describe_unknown(output, name)} The stored output has one: declare it again "
                "to load it."
            )
    for name in layout.fields:
        if name in values:
            assign(output, name, values[name])
        elif name not in layout.optional:
            field = type(output).__dataclass_fields__[name]
            if not has_default(field):
                raise TypeError(
                    f"{_describe_missing(output, [name])} The stored output has no value for it: "
                    "give the field a default to load it."
                )
            is_constant = field.default is not MISSING
            assign(output, name, field.default if is_constant else field.default_factory())
