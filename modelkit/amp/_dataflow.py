"""Read from the source of a module's `forward` what it gives to its children, without running it.

This is a rough reading, good enough to find residual sums. A loop counts as one pass. Of an `if`,
only the branch that the module's settings choose is read, and both if the test is anything else.
"""

import ast
import dataclasses
import functools
import inspect
import tokenize
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from torch import nn

from modelkit._modules.wrappers import unwrap
from modelkit._torch.modules import child_slots

# A tensor's methods that change only its form.
_SAME_VALUES = {
    *("to", "float", "type_as", "clone", "contiguous", "view", "view_as", "reshape", "flatten"),
    *("permute", "transpose", "squeeze", "unsqueeze"),
}
_SETTINGS = (bool, int, str, type(None))


@dataclasses.dataclass(eq=False)
class Value:
    """Stands for something that is only known when the module runs, such as a tensor."""

    is_argument: bool = False
    is_sum: bool = False
    is_returned: bool = False
    added_at: int = -1
    """The number of children that had been called when it was last a term of a sum."""


@dataclasses.dataclass
class ChildCall:
    child: nn.Module
    inputs: list[Value]
    """All that its arguments may be."""
    result: Value


Options = list[Any]
"""All that an expression may be: `Value`s, and the module's own attributes as they are."""


def child_calls(module: nn.Module) -> list[ChildCall]:
    """The calls that `module` makes, in order. None are found if its source is not available."""
    reader = _Reader(module)
    if type(module).forward is nn.Sequential.forward:
        result: Options = [Value(is_argument=True)]
        for child in child_slots(module).values():
            result = reader.call_child(child, result) if child is not None else result
    else:
        result = reader.call_method(type(module).forward, None)
    for value in _values(result):
        value.is_returned = True
    return reader.calls


@functools.lru_cache(maxsize=1024)
def _definition(function: Callable[..., Any]) -> ast.FunctionDef | None:
    try:
        source = inspect.getsource(function)
        # Dedenting would fail on a string or a comment that starts further left.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError, tokenize.TokenError):
        return None
    return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)


def _unique(options: Iterable[Any]) -> Options:
    return list({id(option): option for option in options}.values())


def _values(options: Options) -> list[Value]:
    return [option for option in options if isinstance(option, Value)]


def _members(options: Options) -> Options:
    """What indexing or looping gives. A part of a tensor counts as the tensor."""
    holders = [option for option in options if isinstance(option, (nn.ModuleList, nn.ModuleDict))]
    members = [member for holder in holders for member in holder.children()]
    return _unique([*members, *_values(options)]) or [Value()]


class _Reader:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.calls: list[ChildCall] = []
        self.open_methods: list[Callable[..., Any]] = []

    def call_child(self, child: nn.Module, inputs: Options) -> Options:
        child = unwrap(child)
        if isinstance(child, nn.Identity) or "drop" in type(child).__name__.lower():
            return inputs
        self.calls.append(ChildCall(child, _values(inputs), Value()))
        return [self.calls[-1].result]

    def call_method(self, function: Callable[..., Any], args: list[Options] | None) -> Options:
        """`args` is None for `forward` itself."""
        if function in self.open_methods or (definition := _definition(function)) is None:
            return [Value()]
        names = [arg.arg for arg in (*definition.args.posonlyargs, *definition.args.args)]
        given = [[Value(is_argument=True)] for _ in names] if args is None else args
        variables = dict(zip(names, [[self.module], *given], strict=False))
        results: Options = []
        self.open_methods.append(function)
        self.run(definition.body, variables, results)
        self.open_methods.pop()
        return results or [Value()]

    def run(self, body: list[ast.stmt], variables: dict[str, Options], results: Options) -> bool:
        """Read statements, and return whether their end can be reached."""
        for node in body:
            match node:
                case ast.Return(value):
                    results += self.evaluate(value, variables) if value else []
                    return False
                case ast.Raise():
                    return False
                case ast.If(test, then, otherwise):
                    branches = self.chosen(test, then, otherwise, variables)
                    ends = [dict(variables) for _ in branches]
                    ends = [
                        end
                        for branch, end in zip(branches, ends, strict=True)
                        if self.run(branch, end, results)
                    ]
                    if not ends:
                        return False
                    for name in {name for end in ends for name in end}:
                        variables[name] = _unique(one for end in ends for one in end.get(name, ()))
                case ast.For(target, items, inner):
                    self.assign(target, _members(self.evaluate(items, variables)), variables)
                    self.run(inner, variables, results)
                case ast.With(body=inner) | ast.While(body=inner) | ast.Try(body=inner):
                    self.run(inner, variables, results)
                case ast.Assign(targets, value):
                    options = self.evaluate(value, variables)
                    for target in targets:
                        self.assign(target, options, variables)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self.assign(target, self.evaluate(value, variables), variables)
                case ast.AugAssign(target, op, value):
                    options = self.evaluate(ast.BinOp(target, op, value), variables)
                    self.assign(target, options, variables)
                case ast.Expr(value):
                    self.evaluate(value, variables)
        return True

    def assign(self, target: ast.expr, options: Options, variables: dict[str, Options]) -> None:
        if isinstance(target, ast.Name):
            variables[target.id] = options
        elif isinstance(target, (ast.Tuple, ast.List)):
            for part in target.elts:
                self.assign(part, [Value()], variables)

    def chosen(
        self, test: ast.expr, then: Any, otherwise: Any, variables: dict[str, Options]
    ) -> list[Any]:
        match self.evaluate(test, variables):
            case [setting] if isinstance(setting, _SETTINGS):
                return [then if setting else otherwise]
        return [then, otherwise]

    def evaluate(self, node: ast.AST, variables: dict[str, Options]) -> Options:
        match node:
            case ast.Name(name):
                return variables.get(name) or [Value()]
            case ast.Constant(constant):
                return [constant]
            case ast.Attribute(owner, name):
                return [self.attribute(one, name) for one in self.evaluate(owner, variables)]
            case ast.Subscript(whole):
                return _members(self.evaluate(whole, variables))
            case ast.IfExp(test, then, otherwise):
                branches = self.chosen(test, then, otherwise, variables)
                return _unique(one for part in branches for one in self.evaluate(part, variables))
            case ast.BinOp(left, ast.Add(), right):
                return self.add(self.evaluate(left, variables) + self.evaluate(right, variables))
            case ast.Call():
                return self.call(node, variables)
        parts = [self.evaluate(part, variables) for part in ast.iter_child_nodes(node)]
        match node, parts:
            case ast.UnaryOp(ast.Not()), [_, [setting]] if isinstance(setting, _SETTINGS):
                return [not setting]
            case ast.BoolOp(op), [_, *terms]:
                if all(len(term) == 1 and isinstance(term[0], _SETTINGS) for term in terms):
                    return [(all if isinstance(op, ast.And) else any)(term[0] for term in terms)]
            case ast.Compare(ops=[ast.Eq() | ast.NotEq() as op]), [[left], _, [right]]:
                if isinstance(left, _SETTINGS) and isinstance(right, _SETTINGS):
                    return [(left == right) == isinstance(op, ast.Eq)]
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as op]), [[left], _, [None]]:
                if not isinstance(left, Value):
                    return [(left is None) == isinstance(op, ast.Is)]
        return [Value()]

    def attribute(self, owner: Any, name: str) -> Any:
        """Only what is stored is read, so that no property runs."""
        if isinstance(owner, nn.Module) and name in child_slots(owner):
            return child_slots(owner)[name]
        # The mode changes after the reading.
        if isinstance(owner, Value) or name == "training":
            return Value()
        found = inspect.getattr_static(owner, name, Value())
        is_method = (
            owner is self.module and isinstance(found, FunctionType) and name not in vars(owner)
        )
        return found if is_method or not hasattr(type(found), "__get__") else Value()

    def add(self, terms: Options) -> Options:
        for term in _values(terms):
            term.added_at = len(self.calls)
        return [Value(is_sum=True)]

    def call(self, node: ast.Call, variables: dict[str, Options]) -> Options:
        name, owner = getattr(node.func, "attr", getattr(node.func, "id", "")), []
        if isinstance(node.func, ast.Attribute):
            owner = self.evaluate(node.func.value, variables)
            callees = [self.attribute(one, name) for one in owner]
        else:
            callees = self.evaluate(node.func, variables)
        args = [self.evaluate(arg, variables) for arg in node.args]
        keywords = [self.evaluate(keyword.value, variables) for keyword in node.keywords]
        inputs = [option for options in (*args, *keywords) for option in options]
        results: Options = []
        for callee in callees:
            if isinstance(callee, nn.Module):
                results += self.call_child(callee, inputs)
            elif isinstance(callee, FunctionType):
                results += self.call_method(callee, args)
            elif name in ("add", "add_"):
                results += self.add(owner + inputs)
            elif name in _SAME_VALUES:
                results += _values(owner)
            elif "drop" in name and args:
                results += args[0]
        return _unique(results) or [Value()]
