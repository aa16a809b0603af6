"""Describes the command line and the documented Python names of the ctxrec on the import path."""

import inspect
import pkgutil
import tomllib
import typing
from pathlib import Path

import typer

import ctxrec
import ctxrec.client
import ctxrec.client.types

MODEL_METHODS = [
    "recommend",
    "recommend_many",
    "with_items",
    "summary",
    "similarity",
    "save",
    "load",
]
LIBRARY_CALLABLES = [
    *(f"ctxrec:{name}" for name in ("read", "describe", "fit", "evaluate", "LogSettings")),
    *(f"ctxrec:Model.{name}" for name in MODEL_METHODS),
    "ctxrec:Interactions.from_arrays",
    "ctxrec.evaluation.trec:write_trec",
]


def describe_commands():
    """Maps each command to its positional arguments, flags and environment variables."""
    project = tomllib.loads((Path(ctxrec.__file__).parents[1] / "pyproject.toml").read_text())
    application = pkgutil.resolve_name(project["project"]["scripts"]["ctxrec"])
    commands = {}

    def visit_command(name, command):
        options = [p for p in command.params if p.param_type_name == "option"]
        commands[name] = {
            "argument_count": len(command.params) - len(options),
            "required_count": sum(parameter.required for parameter in command.params),
            "flags": sorted(flag for p in options for flag in (*p.opts, *p.secondary_opts)),
            "variables": sorted(p.envvar for p in options if p.envvar),
        }
        for child_name, child in getattr(command, "commands", {}).items():
            visit_command(f"{name} {child_name}", child)

    visit_command("ctxrec", typer.main.get_command(application))
    return commands


def describe_callables():
    """Maps each documented function and method to its parameters."""
    callables = {name: pkgutil.resolve_name(name) for name in LIBRARY_CALLABLES}
    for client_class in (ctxrec.client.Client, ctxrec.client.AsyncClient):
        prefix, client = f"ctxrec.client:{client_class.__name__}", client_class()
        callables[prefix] = client_class
        for name in dir(client_class):
            if not name.startswith("_") and callable(method := getattr(client, name)):
                callables[f"{prefix}.{name}"] = method
    return {name: describe_parameters(function) for name, function in callables.items()}


def describe_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "positional": [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        "keywords": [p.name for p in named if p.kind != p.POSITIONAL_ONLY],
        "required": [p.name for p in named if p.default is p.empty],
        "has_variadic_keywords": any(p.kind == p.VAR_KEYWORD for p in parameters),
    }


def describe_types():
    """Maps each exception class to its public bases, and each client type to its keys."""
    exported = [getattr(ctxrec.client, name) for name in ctxrec.client.__all__]
    errors = [ctxrec.InputError, *(cls for cls in exported if issubclass(cls, Exception))]
    return {error.__name__: [base.__name__ for base in error.__mro__] for error in errors} | {
        name: sorted(value.__required_keys__ | value.__optional_keys__)
        for name, value in vars(ctxrec.client.types).items()
        if typing.is_typeddict(value)
    }
