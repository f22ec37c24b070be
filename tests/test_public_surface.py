"""The public names, with their members and arguments, are those of `public_surface.txt`.

A line that a release has had must stay. After adding a name, run this module to rewrite the file.
"""

import importlib
import inspect
from pathlib import Path

FILE = Path(__file__).with_name("public_surface.txt")
MODULES = [
    "static_optim",
    "static_optim.authoring",
    "static_optim.interop",
    "static_optim.schedules",
    "static_optim_checks",
]


def arguments_of(thing):
    if not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return ""
    plain = [
        argument.replace(
            annotation=argument.empty,
            default=argument.empty if argument.default is argument.empty else ...,
        )
        for argument in inspect.signature(thing).parameters.values()
        if argument.name != "self"
    ]
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=")


def members_of(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("static_optim")]
    names = {n for base in ours for n in (*vars(base), *vars(base).get("__annotations__", ()))}
    return {n + arguments_of(getattr(kind, n, None)) for n in names if not n.startswith("_")}


def surface():
    """A class lists the members that no public base of it has in the same form."""
    public = {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module in MODULES
        for name in importlib.import_module(module).__all__
    }
    classes = [each for each in public.values() if isinstance(each, type)]
    lines = []
    for name, thing in sorted(public.items()):
        if not isinstance(thing, type):
            lines.append(name + arguments_of(thing))
            continue
        bases = [base for base in classes if base is not thing and base in thing.__mro__]
        own = members_of(thing).difference(*map(members_of, bases))
        parents = [base.__name__ for base in thing.__mro__ if base in bases][:1]
        lines.append(" is a ".join([name + arguments_of(thing.__init__), *parents]))
        lines += [f"{name}.{member}" for member in sorted(own)]
    return lines


def test_the_surface_is_the_recorded_one():
    assert surface() == FILE.read_text().splitlines()


if __name__ == "__main__":
    FILE.write_text("\n".join([*surface(), ""]))
