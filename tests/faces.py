"""What an object promises, as one line that a test can pin."""

import inspect


def public_face(value):
    """The arguments of its class, then its public attributes, the methods with their arguments."""
    parts = [_arguments(type(value))]
    for name in dir(value):
        if not name.startswith("_"):
            member = getattr(value, name, None)
            parts.append(name + _arguments(member) if inspect.ismethod(member) else name)
    return " ".join(parts)


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
