"""Describes the public surface in the notation of `surface.txt`. Run as a module, it prints today's."""

import argparse
import ast
import inspect
from contextlib import suppress
from unittest import mock

import mirrored
from mirrored import commands


class Text(str):
    """A default as it is written, which a signature prints with no quotes around it."""

    __repr__ = str.__str__


def signature_of(function):
    """Its signature with no annotations, no `self`, and the defaults as text."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty, default=_as_text(p.default)) for p in parameters if p.name != "self"]
    return inspect.Signature(plain)


def parse_signature(text):
    """The inverse of `str(signature_of(function))`."""
    arguments = ast.parse(f"def f{text}: ...").body[0].args
    kinds = inspect.Parameter
    positional = [(a, kinds.POSITIONAL_ONLY) for a in arguments.posonlyargs]
    positional += [(a, kinds.POSITIONAL_OR_KEYWORD) for a in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    found = [(*pair, default) for pair, default in zip(positional, defaults, strict=True)]
    found += [(arguments.vararg, kinds.VAR_POSITIONAL, None)]
    found += [(a, kinds.KEYWORD_ONLY, d) for a, d in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    found += [(arguments.kwarg, kinds.VAR_KEYWORD, None)]
    return inspect.Signature(
        [kinds(a.arg, kind, default=Text(ast.unparse(d)) if d else kinds.empty) for a, kind, d in found if a]
    )


def _as_text(default):
    if default is inspect.Parameter.empty:
        return default
    with suppress(SyntaxError):
        return Text(ast.unparse(ast.parse(repr(default), mode="eval")))
    return Text(getattr(default, "__name__", "..."))


def describe(name, value):
    is_function = inspect.isroutine(value) and callable(value)
    return f"{name}{signature_of(value)}" if is_function or _has_own_constructor(value) else name


def _has_own_constructor(value):
    return inspect.isclass(value) and inspect.isfunction(value.__init__)


def public_modules(module=mirrored):
    yield module
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from public_modules(value)


def _homes():
    """Where each class and function is described: under its own name, in the module nearest to its code."""
    ranked = {}
    for module in public_modules():
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                is_inside = f"{value.__module__}.".startswith(f"{module.__name__}.")
                rank = name == value.__name__, is_inside and len(module.__name__), -len(module.__name__)
                ranked.setdefault(value, []).append((rank, f"{module.__name__}.{name}"))
    return {value: max(places)[1] for value, places in ranked.items()}


def _members(cls):
    """The lines for its public methods and properties."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("mirrored.")]
    found = {name: member for base in ours for name, member in vars(base).items() if hasattr(member, "__get__")}
    names = (name for name in sorted(found) if not name.startswith("_") and hasattr(cls, name))
    return [describe(name, getattr(cls, name)) for name in names]


def module_lines(module, homes):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if callable(value) and homes[value] != f"{module.__name__}.{name}":
            yield f"{name} = {homes[value]}"
            continue
        yield describe(name, value)
        if inspect.isclass(value):
            base = next((base for base in value.__mro__[1:] if base in homes), None)
            yield from [f"{name} < {homes[base]}"] if base else []
            inherited = _members(base) if base else []
            yield from (f"{name}.{line}" for line in _members(value) if line not in inherited)


def command_lines():
    """A line for each command, with its positional arguments, and one for each flag."""
    parsing = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with parsing as parse_args, suppress(SystemExit):
        commands.main([])
    return list(_parser_lines(parse_args.call_args.args[0]))


def _parser_lines(parser):
    groups = [action for action in parser._actions if action.nargs == argparse.PARSER]
    positional = [action for action in parser._actions if not action.option_strings and action not in groups]
    yield " ".join([parser.prog, *(action.dest.upper() for action in positional if action.nargs not in ("?", "*"))])
    for action in parser._actions:
        default = "required" if action.required else f"default {action.default}"
        values = "" if action.nargs == 0 else f" VALUE{action.nargs or ''} ({default})"
        yield from (f"{parser.prog} {flag}{values}" for flag in action.option_strings if action.dest != "help")
    for group in groups:
        for command in group.choices.values():
            yield from _parser_lines(command)


if __name__ == "__main__":
    homes = _homes()
    for module in public_modules():
        print(f"[{module.__name__}]", *module_lines(module, homes), "", sep="\n")
    print("[command line]", *command_lines(), sep="\n")
