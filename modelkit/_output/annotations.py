"""Whether a field is annotated with a given class, also where the annotation is a string."""

import ast
import sys
import types
import typing
from typing import Any

from modelkit._torch.graphs import called_not_traced


@called_not_traced
def is_annotated_as(cls: Any, name: str, kind: type) -> bool:
    """Whether `cls`'s field is annotated with `kind`, a base of it, or a union that has one.

    `dict`, `Mapping` and `Any` do not count: only a dataclass does, as every output class is.
    """
    field = cls.__dataclass_fields__[name]
    # A string has to be read in the module of the base class that declared the field.
    owners = [b for b in cls.__mro__ if vars(b).get("__dataclass_fields__", {}).get(name) is field]
    scope = getattr(sys.modules.get(owners[-1].__module__), "__dict__", {})
    named = _alternatives(field.type, scope)
    return any(
        base in named or base.__name__ in named
        for base in kind.__mro__
        if "__dataclass_fields__" in vars(base)
    )


def _alternatives(annotation: Any, scope: dict[str, Any]) -> list[Any]:
    """The members of a union: each a class, or its name if it was written as a string."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        try:
            return _written_alternatives(ast.parse(annotation.strip(), mode="eval").body, scope)
        except SyntaxError:  # An annotation can be any text.
            return []
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _alternatives(arguments[0], scope)
    if origin in (typing.Union, types.UnionType):
        return [found for member in arguments for found in _alternatives(member, scope)]
    if type(annotation).__name__ == "TypeAliasType":
        return _alternatives(annotation.__value__, scope)
    return [origin or annotation]


def _written_alternatives(node: ast.expr, scope: dict[str, Any]) -> list[Any]:
    """List the members of a union in a string annotation, from its syntax tree.

    The string is not evaluated, since that would fail for a local class, and for one that is
    imported only for type checkers.
    """
    members: list[ast.expr] = []
    match node:
        case ast.Constant(str(text)):
            return _alternatives(text, scope)
        case ast.Name(name):
            # The name may be an alias, as after `import Encoded as E`.
            rest = {key: value for key, value in scope.items() if key != name}
            return [name, *_alternatives(scope.get(name), rest)]
        case ast.Attribute(_, name):
            return [name]
        case ast.BinOp(left, ast.BitOr(), right):
            members = [left, right]
        case ast.Subscript(generic, inside):
            arguments = inside.elts if isinstance(inside, ast.Tuple) else [inside]
            form = ast.unparse(generic).rpartition(".")[2]
            forms = {"Optional": arguments, "Union": arguments, "Annotated": arguments[:1]}
            members = forms.get(form, [generic])
    return [found for member in members for found in _written_alternatives(member, scope)]
