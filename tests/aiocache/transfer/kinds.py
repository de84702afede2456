"""Every kind of field, made at random with the rows that it stands for."""

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack


def _tensor(chance, *shape, dtype=torch.int64):
    numbers = [chance.randrange(100) for _ in range(int(np.prod(shape)))]
    return torch.tensor(numbers).to(dtype).reshape(shape)


def _each(row, join=list):
    def make(chance, count):
        return join(rows := [row(chance) for _ in range(count)]), rows

    return make


def _dense(dtype):
    def make(chance, count):
        column = _tensor(chance, count, chance.randint(1, 2), 2, dtype=dtype)
        return column, list(column)

    return make


def _jagged(rows, dim=1):
    offsets = torch.tensor([0, *(row.size(dim - 1) for row in rows)]).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(torch.cat(rows, dim - 1), offsets, jagged_dim=dim)


def _as_verl_does(rows):
    """It names the ragged dimension afterwards, so the shape says another."""
    offsets = torch.tensor([0, *(row.size(1) for row in rows)]).cumsum(0)
    nested = torch.nested.nested_tensor_from_jagged(torch.cat(rows, 1), offsets)
    nested._ragged_idx = 2
    return nested


def _with_holes(chance, count):
    padded = _tensor(chance, count, 5)
    lengths = torch.tensor([chance.randint(1, 4) for _ in range(count)])
    nested = torch.nested.narrow(padded, 1, torch.ones_like(lengths), lengths, torch.jagged)
    return nested, [row[1 : 1 + n] for row, n in zip(padded, lengths, strict=True)]


def _word(chance):
    return "".join(chance.choices('aé"\n😀', k=chance.randint(0, 4)))


def _value(chance):
    nested = {"role": _word(chance), 1: [None, (2.5, b"\0")], "t": _tensor(chance, 2)}
    return chance.choice([None, True, 3, _word(chance), [], [[1], [2]], nested, np.float32(1.5)])


def _objects(rows):
    return np.fromiter(rows, object)


def _stack(rows):
    return NonTensorStack(*map(NonTensorData, rows))


def _same(chance, count):
    return NonTensorData(word := _word(chance), batch_size=[count]), [word] * count


def _tensors_or_none(chance, count):
    make = chance.choice([_dense(torch.int64), _each(lambda _: None, _stack)])
    return make(chance, count)


def _columns(chance):
    return _tensor(chance, 4, chance.randint(1, 3))


_ANYWHERE = {
    "dense": _dense(torch.int64),
    "bfloat16": _dense(torch.bfloat16),
    "scalars": _each(_tensor, torch.stack),
    "jagged": _each(lambda chance: _tensor(chance, chance.randint(0, 3)), _jagged),
    "jagged rows": _each(lambda chance: _tensor(chance, chance.randint(1, 3), 2), _jagged),
    "jagged columns": _each(_columns, lambda rows: _jagged(rows, 2)),
    "jagged columns of verl": _each(_columns, _as_verl_does),
    "jagged with holes": _with_holes,
    "strings": _each(_word, np.array),
    "tables of strings": _each(lambda chance: np.array([_word(chance), "b"]), np.stack),
    "objects": _each(_value, _objects),
}
KINDS = {
    **_ANYWHERE,
    **{f"boxed {name}": make for name, make in _ANYWHERE.items()},
    "strided": _each(
        lambda chance: _tensor(chance, chance.randint(1, 3), chance.randint(1, 3)),
        torch.nested.as_nested_tensor,
    ),
    "numpy": _each(lambda chance: _tensor(chance, 3).numpy(), np.stack),
    "dates": _each(lambda chance: np.datetime64(chance.randrange(999), "D"), np.array),
    "list of arrays": _each(lambda chance: _columns(chance).numpy()),
    "list of tensors": _each(_columns),
    "list of values": _each(_value),
    "boxed values": _each(_value, _stack),
    "boxed arrays of two dtypes": _each(lambda c: np.ones(2, c.choice([int, float])), _stack),
    "boxed one value": _same,
    "boxed tensors or none": _tensors_or_none,
}


def make(kind, chance, count):
    return KINDS[kind](chance, count)


def plain(value):
    """A form that compares by kind and content."""
    if isinstance(value, torch.Tensor | np.ndarray):
        dtype = str(value.dtype).removeprefix("torch.")
        return "text" if "U" in dtype else dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return value


def rows_of(data, name):
    column = data.get(name)
    if isinstance(column, NonTensorStack | NonTensorData):
        return [row.data for row in column.unbind(0)]
    return list(column.unbind() if isinstance(column, torch.Tensor) else column)


def check(kind, data, wanted):
    assert plain(rows_of(data, "f")) == plain(wanted)
    if "jagged" in kind:
        ragged = [n for n, size in enumerate(data["f"].shape) if not isinstance(size, int)]
        assert ragged == [2 if "columns" in kind else 1]
