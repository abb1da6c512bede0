"""Changes to the statements that made what failed. Each returns None if it finds no place."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from nbmem.diagnosis.oom import rewrites
from nbmem.model.findings import Edit

_MAKERS = ("rand", "randn", "randint", "ones", "zeros", "empty", "full", "normal")


@dataclass(frozen=True)
class Setup:
    statements: tuple[Edit, ...]

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Setup":
        return cls(tuple(map(Edit, dict.fromkeys(filter(None, texts)))))

    @property
    def edits(self) -> tuple[Edit, ...]:
        return tuple(edit for edit in self.statements if edit.new or edit.then)

    def changed(
        self, rewrite: Callable[[str], str | None], everywhere: bool = False
    ) -> "Setup | None":
        """Rewrites the nearest statement that can be."""
        statements = list(self.statements)
        for position, edit in enumerate(statements):
            if edit.old and (new := rewrite(edit.new or edit.old)):
                statements[position] = replace(edit, new=new)
                if not everywhere:
                    break
        return Setup(tuple(statements)) if statements != [*self.statements] else None

    def at(self, statement: str, rewrite: Callable[[str], str | None]) -> "Setup | None":
        current = next(
            (edit.new or edit.old for edit in self.statements if edit.old == statement), None
        )
        return self.changed(lambda text: rewrite(text) if text == current else None)

    def with_keywords(self, function: str, **keywords: object) -> "Setup | None":
        """`function` is a pattern for the name of what is called."""
        texts = [edit.old or "" for edit in self.statements]
        spread = {
            key: name
            for text in texts
            for name in _assigned(text)
            for key in keywords
            if re.search(rf"\b{key}\b", text)
        }
        return self.changed(lambda text: rewrites.with_keywords(text, function, keywords, spread))

    def after(self, name: str, lines: str) -> "Setup":
        """Adds lines after the statement that last assigned a variable."""
        for position, edit in enumerate(self.statements):
            if edit.old and name in _assigned(edit.old):
                added = replace(edit, then=f"{edit.then}\n{lines}".lstrip())
                return Setup((*self.statements[:position], added, *self.statements[position + 1 :]))
        return self.before(lines)

    def before(self, lines: str) -> "Setup":
        return Setup((*self.statements, Edit(None, then=lines)))

    def with_size(self, names: str, old: int, new: int, axes: slice) -> "Setup | None":
        """Changes a number where it has one of these names; else in shapes, slices and calls."""

        def replaced(find: Callable[[ast.AST], Iterator[ast.expr]]) -> Callable[[str], str | None]:
            return lambda text: rewrites.with_numbers(text, find, old, new)

        return (
            self.changed(replaced(lambda node: _named_values(node, names)))
            or self.changed(replaced(lambda node: _in_shapes(node, axes)), everywhere=True)
            or self.changed(replaced(lambda node: _passed_as(node, self._parameters(names))))
        )

    def _parameters(self, names: str) -> dict[str, int]:
        """Returns the functions that take the number, with its position."""
        trees = (rewrites.parse(edit.old or "") for edit in self.statements)
        found = {
            tree.name: position
            for tree in trees
            if isinstance(tree, ast.FunctionDef)
            for position, parameter in enumerate(tree.args.args)
            if re.search(names, parameter.arg)
        }
        return found | ({"DataLoader": 1} if re.search(names, "batch_size") else {})


def _assigned(statement: str) -> set[str]:
    tree = rewrites.parse(statement)
    targets = tree.targets if isinstance(tree, ast.Assign) else []
    parts = (part for target in targets for part in getattr(target, "elts", [target]))
    return {part.id for part in parts if isinstance(part, ast.Name)}


def _named_values(node: ast.AST, names: str) -> Iterator[ast.expr]:
    pairs: list[tuple[object, ast.expr | None]] = []
    match node:
        case ast.keyword(arg=name, value=value):
            pairs = [(name, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            pairs = [*zip(map(ast.unparse, targets), values, strict=False)]
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            pairs = [(ast.unparse(target), value)]
        case ast.Dict(keys, values):
            pairs = [*zip((getattr(key, "value", "") for key in keys), values, strict=True)]
        case ast.arguments(args=parameters, defaults=values):
            pairs = [*zip((p.arg for p in parameters[::-1]), values[::-1], strict=False)]
        case ast.Call(function, [value, *_]) if ast.unparse(function).endswith(("Resize", "Crop")):
            pairs = [("image_size", value)]
    for label, expression in pairs:
        if expression and re.search(names, str(label)):
            yield from getattr(expression, "elts", [expression])


def _in_shapes(node: ast.AST, axes: slice) -> Iterator[ast.expr]:
    match node:
        case ast.Call(function, arguments) if rewrites.last_name(function) in _MAKERS:
            tuples = [argument.elts for argument in arguments if isinstance(argument, ast.Tuple)]
            shape = tuples[0] if tuples else arguments
            yield from shape[axes] if len(shape) >= -axes.start else ()
        case ast.Call(ast.Name("range"), [_, _, step]) if axes.start == 0:
            yield step
        case ast.Call(ast.Attribute(attr="split"), [size]) if axes.start == 0:
            yield size
        case ast.Slice(upper=ast.BinOp(right=size)) if axes.start == 0:
            yield size


def _passed_as(node: ast.AST, parameters: dict[str, int]) -> Iterator[ast.expr]:
    if isinstance(node, ast.Call) and (name := rewrites.last_name(node.func)) in parameters:
        yield from node.args[parameters[name] :][:1]
