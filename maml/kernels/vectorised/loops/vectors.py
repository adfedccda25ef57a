"""Vector instructions for Numba, which on its own keeps no tile of results in registers.

A `Memory` is an address with a length, and a `Vector` is what one load from it gives. A vector may be several
registers wide: LLVM splits it. LLVM would take one of 48 lanes apart into single elements, so a length that
is no power of two is kept as equal *pieces*. A tile is a tuple of vectors.

`NUMBA_BOUNDSCHECK=1` has every access checked.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from maml.kernels.vectorised.launch import processor

_INT, _INT32 = ir.IntType(64), ir.IntType(32)

# Takes a range of workers, and the address of what `launch` has packed.
Loop = Callable[[int, int, int], None]

# Python never calls these, and its wrappers would take as long to compile as they do.
_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
called: Any = numba.njit(**_INNER)
inlined: Any = numba.njit(forceinline=True, **_INNER)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


class Memory(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes, self.vector = dtype, lanes, Vector(dtype, lanes)
        super().__init__(f"Memory({dtype}, {lanes})")


def _piece_lanes(lanes: int) -> int:
    """The largest power of two that divides `lanes`."""
    return lanes & -lanes


def _vector_type(element: Any, lanes: int) -> Any:
    piece = ir.VectorType(element, _piece_lanes(lanes))
    return piece if piece.count == lanes else ir.ArrayType(piece, lanes // piece.count)


def _pieces(builder: Any, vector: Any) -> list[Any]:
    return cgutils.unpack_tuple(builder, vector) if isinstance(vector.type, ir.ArrayType) else [vector]


def _joined(builder: Any, pieces: list[Any]) -> Any:
    return cgutils.pack_array(builder, pieces) if len(pieces) > 1 else pieces[0]


def _piecewise(builder: Any, write: Callable[..., Any], *vectors: Any) -> Any:
    operands = zip(*(_pieces(builder, vector) for vector in vectors), strict=True)
    return _joined(builder, [write(builder, *pieces) for pieces in operands])


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, _vector_type(manager.lookup(kind.dtype).get_value_type(), kind.lanes))


@register_model(Memory)
class _MemoryModel(models.StructModel):
    def __init__(self, manager: Any, kind: Memory) -> None:
        super().__init__(manager, kind, [("data", types.CPointer(kind.dtype)), ("size", types.int64)])


class _Code:
    """Writes LLVM's instructions for the elements of one memory."""

    def __init__(self, context: Any, builder: Any, kind: Memory, memory: Any, lanes: int = 0) -> None:
        self.context, self.builder, self.lanes = context, builder, lanes or kind.lanes
        self.data, self.size = cgutils.unpack_tuple(builder, memory, 2)
        self.vector = _vector_type(context.get_value_type(kind.dtype), self.lanes)
        self.piece = ir.VectorType(context.get_value_type(kind.dtype), _piece_lanes(self.lanes))
        self.alignment = kind.dtype.bitwidth // 8

    def address(self, offsets: list[Any], count: Any) -> Any:
        """Of `count` elements at the sum of the offsets."""
        builder, address, start = self.builder, self.data, _INT(0)
        for offset in offsets:
            address, start = builder.gep(address, [offset]), builder.add(start, offset)
        if numba.config.BOUNDSCHECK:
            with builder.if_then(builder.icmp_signed(">", count, _INT(0))):
                for index in (start, builder.add(start, builder.sub(count, _INT(1)))):
                    cgutils.do_boundscheck(self.context, builder, index, self.size)
        return address

    def load(self, offsets: list[Any], count: Any = None) -> Any:
        """Lanes from `count` on are zero, and their memory is not touched."""
        pieces = [
            self.builder.load(address, align=self.alignment, typ=self.piece)
            if mask is None
            else self._masked("load", self.piece, address, _INT32(self.alignment), mask, self.piece(None))
            for address, mask in self._places(offsets, count)
        ]
        return _joined(self.builder, pieces)

    def store(self, offsets: list[Any], value: Any, count: Any = None) -> None:
        places = self._places(offsets, count)
        for piece, (address, mask) in zip(_pieces(self.builder, value), places, strict=True):
            if mask is None:
                self.builder.store(piece, address, align=self.alignment)
            else:
                self._masked("store", ir.VoidType(), piece, address, _INT32(self.alignment), mask)

    def _places(self, offsets: list[Any], count: Any) -> Iterator[tuple[Any, Any]]:
        """Each piece's address, and with a `count` the mask of its lanes that come before that."""
        builder, lanes = self.builder, self.piece.count
        start = self.address(offsets, _INT(self.lanes) if count is None else count)
        for first in range(0, self.lanes, lanes):
            mask = None
            if count is not None:
                own = ir.VectorType(_INT32, lanes)(list(range(first, first + lanes)))
                mask = builder.icmp_signed("<", own, _repeated(builder, builder.trunc(count, _INT32), lanes))
            yield builder.bitcast(builder.gep(start, [_INT(first)]), self.piece.as_pointer()), mask

    def _masked(self, verb: str, result: Any, *arguments: Any) -> Any:
        return _call(self.builder, f"llvm.masked.{verb}.{_suffix(self.piece)}.p0", result, list(arguments))


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _repeated(builder: Any, value: Any, lanes: int) -> Any:
    own = _piece_lanes(lanes)
    first = builder.insert_element(ir.VectorType(value.type, own)(ir.Undefined), value, _INT32(0))
    piece = builder.shuffle_vector(first, first, ir.VectorType(_INT32, own)(None))
    return _joined(builder, [piece] * (lanes // own))


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.{_suffix(a.type)}", a.type, [a, b, c])


def _either(builder: Any, condition: Any, kind: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    slot = kind and cgutils.alloca_once(builder, kind)
    with builder.if_else(condition, likely=True) as branches:
        for branch, write in zip(branches, (yes, no), strict=True):
            with branch:
                value = write()
                if slot:
                    builder.store(value, slot)
    return slot and builder.load(slot)


def _read(context: Any, builder: Any, kind: Any, address: Any, skipped: int = 0) -> Any:
    """A value of 8-byte fields, which lie in memory as they do in LLVM."""
    start = builder.add(address, _INT(skipped))
    return builder.load(builder.inttoptr(start, context.get_value_type(kind).as_pointer()), align=8)


@intrinsic(prefer_literal=True)
def read(_: Any, address: Any, count: Any, dtype: Any, lanes: Any, plan: Any) -> Any:
    """What `launch` has packed: a tuple of `count` memories, and a plan of the class `plan`."""
    memories = types.UniTuple(Memory(dtype.instance_type, lanes.literal_value), count.literal_value)
    kind = _type_of(plan.instance_class)

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = (
            _read(context, builder, memories, args[0]),
            _read(context, builder, kind, args[0], 16 * len(memories)),
        )
        return context.make_tuple(builder, signature.return_type, parts)

    return types.Tuple([memories, kind])(address, count, dtype, lanes, plan), write


def _type_of(annotation: Any) -> Any:
    if hasattr(annotation, "_fields"):
        return types.BaseTuple.from_types([*map(_type_of, annotation.__annotations__.values())], annotation)
    if get_args(annotation):
        return types.UniTuple(types.int64, len(get_args(annotation)))
    return {int: types.int64, float: types.float64, np.ndarray: Memory(types.int64, 1)}[annotation]


@intrinsic
def _element(_: Any, memory: Any, index: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_Code(context, builder, memory, args[0]).address([args[1]], _INT(1)))

    return memory.dtype(memory, types.int64), write


@overload(operator.getitem, jit_options={"forceinline": True, **_INNER})
def _getitem(memory: Any, index: Any) -> Any:
    def get(memory: Any, index: Any) -> Any:
        return _element(memory, index)

    return get if isinstance(memory, Memory) else None


@intrinsic
def size(_: Any, memory: Any) -> Any:
    return types.int64(memory), lambda context, builder, signature, args: builder.extract_value(args[0], 1)


@intrinsic(prefer_literal=True)
def several(_: Any, table: Any, index: Any, count: Any) -> Any:
    """A tuple of `count` entries."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = _Code(context, builder, table, args[0])
        entries = [
            builder.load(code.address([args[1], _INT(n)], _INT(1))) for n in range(count.literal_value)
        ]
        return cgutils.pack_array(builder, entries)

    return types.UniTuple(table.dtype, count.literal_value)(table, types.int64, count), write


@intrinsic
def load(_: Any, memory: Any, index: Any, count: Any) -> Any:
    """A vector of at most `count` elements, filled up with zeros."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = _Code(context, builder, memory, args[0])
        whole, load = builder.icmp_signed(">=", args[2], _INT(code.lanes)), partial(code.load, [args[1]])
        return _either(builder, whole, code.vector, load, partial(load, args[2]))

    return memory.vector(memory, types.int64, types.int64), write


@intrinsic
def store(_: Any, memory: Any, index: Any, vector: Any, count: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = _Code(context, builder, memory, args[0])
        whole = builder.icmp_signed(">=", args[3], _INT(code.lanes))
        store = partial(code.store, [args[1]], args[2])
        _either(builder, whole, None, store, partial(store, args[3]))

    return types.void(memory, types.int64, vector, types.int64), write


@intrinsic
def prefetch(_: Any, memory: Any, index: Any) -> Any:
    """Ask for a vector that will be needed soon. Any address is harmless."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.gep(builder.extract_value(args[0], 0), [args[1]])
        for line in range(0, memory.lanes, 512 // memory.dtype.bitwidth):
            address = builder.bitcast(builder.gep(start, [_INT(line)]), cgutils.voidptr_t)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *map(_INT32, (0, 3, 1))])

    return types.void(memory, types.int64), write


@intrinsic
def tile_of(_: Any, vector: Any, rows: Any) -> Any:
    """The same vector for each of `rows`."""
    return types.UniTuple(vector, len(rows))(vector, rows), (
        lambda context, builder, signature, args: cgutils.pack_array(builder, [args[0]] * len(rows))
    )


@intrinsic
def load_tile(_: Any, memory: Any, index: Any, rows: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = _Code(context, builder, memory, args[0])
        return cgutils.pack_array(
            builder, [code.load([args[1], r]) for r in cgutils.unpack_tuple(builder, args[2])]
        )

    return types.UniTuple(memory.vector, len(rows))(memory, types.int64, rows), write


@intrinsic
def store_tile(_: Any, memory: Any, index: Any, rows: Any, tile: Any, count: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = _Code(context, builder, memory, args[0])
        pairs = list(zip(*(cgutils.unpack_tuple(builder, part) for part in args[2:4]), strict=True))

        def store(count: Any = None) -> None:
            for row, vector in pairs:
                code.store([args[1], row], vector, count)

        _either(
            builder,
            builder.icmp_signed(">=", args[4], _INT(code.lanes)),
            None,
            store,
            partial(store, args[4]),
        )

    return types.void(memory, types.int64, rows, tile, types.int64), write


@intrinsic(prefer_literal=True)
def add_products(_: Any, tile: Any, memory: Any, rows: Any, index: Any, vector: Any, lanewise: Any) -> Any:
    """Each row gains `vector` times the element at `index` of that row, or if `lanewise` the vector there."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code, sums = _Code(context, builder, memory, args[1]), []
        for total, row in zip(*(cgutils.unpack_tuple(builder, args[n]) for n in (0, 2)), strict=True):
            if lanewise.literal_value:
                factor = code.load([row, args[3]])
            else:
                factor = _repeated(builder, builder.load(code.address([row, args[3]], _INT(1))), code.lanes)
            sums.append(_piecewise(builder, _multiply_add, factor, args[4], total))
        return cgutils.pack_array(builder, sums)

    return tile(tile, memory, rows, types.int64, vector, lanewise), write


@intrinsic
def one_register(_: Any, memory: Any) -> Any:
    """The same memory with vectors of one register, and their number of lanes."""
    lanes = 8 * processor().vector_bytes // memory.dtype.bitwidth

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, (args[0], _INT(lanes)))

    return types.Tuple([Memory(memory.dtype, lanes), types.int64])(memory), write


@intrinsic
def transpose(_: Any, target: Any, to: Any, source: Any, start: Any, steps: Any, counts: Any) -> Any:
    """Copy `counts[0]` rows of `counts[1]` elements, at most a square of vectors, as columns.

    `steps` are those from row to row, in the source and in the target.
    """
    lanes = target.lanes

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        writer, reader = _Code(context, builder, target, args[0]), _Code(context, builder, source, args[2])
        (down, across), (rows, columns) = (cgutils.unpack_tuple(builder, pair) for pair in args[4:])
        half = lanes // 2
        zips = [[at + n // 2 + n % 2 * lanes for n in range(lanes)] for at in (0, half)]

        def copy(masked: bool) -> None:
            def count(line: int, lines: Any, elements: Any) -> Any:
                return (
                    builder.select(builder.icmp_signed("<", _INT(line), lines), elements, _INT(0))
                    if masked
                    else None
                )

            square = [
                reader.load([args[3], builder.mul(down, _INT(n))], count(n, rows, columns))
                for n in range(lanes)
            ]
            for _ in range(lanes.bit_length() - 1):
                square = [
                    builder.shuffle_vector(square[n], square[n + half], ir.VectorType(_INT32, lanes)(order))
                    for n in range(half)
                    for order in zips
                ]
            for n, vector in enumerate(square):
                writer.store([args[1], builder.mul(across, _INT(n))], vector, count(n, columns, rows))

        whole = builder.icmp_signed("==", builder.add(rows, columns), _INT(2 * lanes))
        _either(builder, whole, None, partial(copy, False), partial(copy, True))

    pair = types.UniTuple(types.int64, 2)
    return types.void(target, types.int64, source, types.int64, pair, pair), write


def _vector_among(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _lanewise(kinds: tuple[Any, ...], write: Callable[..., Any]) -> Any:
    """An intrinsic whose operands are vectors, or numbers that stand for vectors of themselves."""
    vector = _vector_among(*kinds)

    def write_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [
            value
            if kind == vector
            else _repeated(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
            for value, kind in zip(args, kinds, strict=True)
        ]
        return _piecewise(builder, write, *operands)

    return vector(*kinds), write_call


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise((a, b), lambda builder, a, b: getattr(builder, instruction)(a, b))

    @overload(operation, jit_options={"forceinline": True, **_INNER})
    def choose(a: Any, b: Any) -> Any:
        def run(a: Any, b: Any) -> Any:
            return apply(a, b)

        return run if _vector_among(a, b) else None


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define(getattr(operator, _name), _instruction)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise((a, b, c), _multiply_add)


@intrinsic
def root(_: Any, a: Any) -> Any:
    return _lanewise((a,), lambda builder, a: _call(builder, f"llvm.sqrt.{_suffix(a.type)}", a.type, [a]))


def _choice(comparison: str) -> Any:
    """Lane by lane, `yes if a <comparison> b else no`. A NaN gives `no`."""

    def write(builder: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, a, b), yes, no)

    return intrinsic(lambda _, a, b, yes, no: _lanewise((a, b, yes, no), write))


if_above, if_at_most, if_equal = map(_choice, (">", "<=", "=="))
