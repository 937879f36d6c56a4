"""Arithmetic on LLVM vectors that reads like NumPy.

A function under `vector_code` runs once, at compile time. Its Python loops are unrolled, and
`code.loop` makes a loop that runs in the kernel.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

F32, F64 = ir.FloatType(), ir.DoubleType()
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
_intrinsic: Any = intrinsic  # Its annotations take the typing context for an argument of each call.


class Value:
    """A scalar or a vector. Python numbers and scalars beside a vector are broadcast."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw, self.builder = code, raw, code.builder
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type
        self.is_integer = isinstance(self.element, ir.IntType)

    def _new(self, raw: Any) -> Value:
        return Value(self.code, raw)

    def _type(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def like(self, other: Value | float) -> Value:
        """`other`, with as many lanes as this value."""
        value = other if isinstance(other, Value) else self._new(self.element(other))
        return value.splat(self.lanes) if self.lanes and not value.lanes else value

    def _apply(self, integer: str, real: str, other: Value | float) -> Value:
        operation = getattr(self.builder, integer if self.is_integer else real)
        return self._new(operation(self.raw, self.like(other).raw))

    def __add__(self, other: Value | float) -> Value:
        return self._apply("add", "fadd", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self._apply("mul", "fmul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._apply("sdiv", "fdiv", other)

    def __and__(self, other: Value | int) -> Value:
        return self._apply("and_", "", other)

    def __or__(self, other: Value | int) -> Value:
        return self._apply("or_", "", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._apply("xor", "", other)

    def __lshift__(self, other: int) -> Value:
        return self._apply("shl", "", other)

    def __rshift__(self, other: int) -> Value:
        return self._apply("ashr", "", other)

    def __invert__(self) -> Value:
        return self._new(self.builder.not_(self.raw))

    def __lt__(self, other: Value | float) -> Value:
        """False where either side is NaN."""
        compare = self.builder.icmp_signed if self.is_integer else self.builder.fcmp_ordered
        return self._new(compare("<", self.raw, self.like(other).raw))

    def where(self, chosen: Value, otherwise: Value | float) -> Value:
        """`chosen` in the lanes where this mask is set."""
        return self._new(self.builder.select(self.raw, chosen.raw, chosen.like(otherwise).raw))

    def min(self, other: Value | float) -> Value:
        """The smaller value, or `other` if either is NaN."""
        return (self < other).where(self, other)

    def max(self, other: Value | float) -> Value:
        """The larger value, or `other` if either is NaN."""
        return (self.like(other) < self).where(self, other)

    def call(self, name: str, *others: Value | float, returns: Any = None) -> Value:
        """Call an LLVM intrinsic on values of this type. The result has as many bits as each."""
        arguments = [self.raw, *(self.like(other).raw for other in others)]
        result = self if returns is None else self.view(returns)
        kind = ir.FunctionType(result.raw.type, [self.raw.type] * len(arguments))
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self._new(self.builder.call(function, arguments))

    def math(self, name: str, *others: Value | float) -> Value:
        """`sqrt`, `fabs` or another of LLVM's generic operations, lane by lane."""
        width = f"v{self.lanes}" if self.lanes else ""
        return self.call(f"llvm.{name}.{width}{self.element.intrinsic_name}", *others)

    def mul_add(self, factor: Value | float, addend: Value | float) -> Value:
        return self.math("fmuladd", factor, addend)

    def to(self, element: Any) -> Value:
        """Convert to a float type, or narrow an integer."""
        if element == self.element:
            return self
        if self.is_integer:
            convert = self.builder.trunc if isinstance(element, ir.IntType) else self.builder.sitofp
        else:
            convert = self.builder.fpext if element == F64 else self.builder.fptrunc
        return self._new(convert(self.raw, self._type(element)))

    def widen(self) -> Value:
        """An integer as int64, to index with."""
        return self._new(self.builder.sext(self.raw, self._type(I64)))

    def view(self, element: Any) -> Value:
        """The same bits as another type, in more or fewer lanes if its size differs."""
        if self.is_integer and isinstance(element, ir.IntType) and self.lanes:
            kind = ir.VectorType(element, self.lanes * self.element.width // element.width)
        else:
            kind = self._type(element)
        return self._new(self.builder.bitcast(self.raw, kind))

    def bits(self) -> Value:
        """A mask as an int64, lane 0 in the lowest bit."""
        packed = self.builder.bitcast(self.raw, ir.IntType(self.lanes))
        return self._new(packed if self.lanes == 64 else self.builder.zext(packed, I64))

    def lowest_bit(self) -> Value:
        return self._new(self.builder.cttz(self.raw, ir.IntType(1)(0)))

    def sum(self) -> Value:
        return self.fold(Value.__add__)

    def splat(self, lanes: int) -> Value:
        empty = ir.VectorType(self.element, lanes)(None)
        first = self._new(self.builder.insert_element(empty, self.raw, I32(0)))
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        """Pick lanes from this vector followed by `other`."""
        mask = ir.VectorType(I32, len(picks))(list(picks))
        return self._new(self.builder.shuffle_vector(self.raw, other.raw, mask))

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into a scalar."""
        rest = self
        while half := rest.lanes // 2:
            rest = combine(
                rest.shuffle(rest, range(half)), rest.shuffle(rest, range(half, 2 * half))
            )
        return self._new(self.builder.extract_element(rest.raw, I32(0)))


class Memory:
    """A contiguous array, indexed flat and unchecked: `a[i]` is a scalar, `a[i, lanes]` a vector."""

    def __init__(self, code: Code, pointer: Any, element: Any) -> None:
        self.code, self.pointer, self.element = code, pointer, element

    def __add__(self, offset: Value | int) -> Memory:
        index = offset.raw if isinstance(offset, Value) else I64(offset)
        return Memory(self.code, self.code.builder.gep(self.pointer, [index]), self.element)

    def _address(self, offset: Value | int, kind: Any) -> Any:
        return self.code.builder.bitcast((self + offset).pointer, kind.as_pointer())

    def __getitem__(self, index: Any) -> Value:
        offset, lanes = index if isinstance(index, tuple) else (index, 0)
        kind = ir.VectorType(self.element, lanes) if lanes else self.element
        return Value(self.code, self.code.builder.load(self._address(offset, kind), align=1))

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        self.code.builder.store(value.raw, self._address(offset, value.raw.type), align=1)

    def prefetch(self) -> None:
        """Start loading this cache line. Any address is allowed."""
        address = self._address(0, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(
            self.code.builder.module, kind, "llvm.prefetch.p0"
        )
        self.code.builder.call(function, [address, I32(0), I32(2), I32(1)])


class Variable:
    """A value that changes inside a kernel loop. The compiler keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.code = initial.code
        self.slot = cgutils.alloca_once(initial.builder, initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.code, self.code.builder.load(self.slot))

    @value.setter
    def value(self, new: Value) -> None:
        self.code.builder.store(new.raw, self.slot)


class _LoopIdentity(ir.MDValue):
    """LLVM's loop metadata contains itself, so it cannot be hashed by content."""

    __hash__ = object.__hash__


class Code:
    """The function being generated."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def constant(self, element: Any, values: Sequence[float]) -> Value:
        return Value(self, ir.VectorType(element, len(values))(list(values)))

    def vector(self, scalars: Sequence[Value]) -> Value:
        raw = ir.VectorType(scalars[0].element, len(scalars))(None)
        for lane, scalar in enumerate(scalars):
            raw = self.builder.insert_element(raw, scalar.raw, I32(lane))
        return Value(self, raw)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the first `count` lanes."""
        return self.constant(I32, range(lanes)) < count.to(I32)

    @contextmanager
    def loop(self, stop: Value | int, step: int = 1) -> Iterator[Value]:
        last = stop.raw if isinstance(stop, Value) else I64(stop)
        with cgutils.for_range_slice(self.builder, I64(0), last, I64(step)) as (index, _):
            yield Value(self, index)
            latch = self.builder.block
        # Unrolling a loop of unknown length only adds register copies to these bodies.
        module = self.builder.module
        rule = module.add_metadata(["llvm.loop.unroll.runtime.disable"])
        identity = module.add_metadata([f"loop{len(module.metadata)}"])
        identity.operands = (identity, rule)
        identity.__class__ = _LoopIdentity
        latch.terminator.set_metadata("llvm.loop", identity)

    def cases(self, value: Value, common: Sequence[int]) -> Iterator[Value]:
        """Generate a loop's body once for each common value, as a constant, and once for the rest."""
        rest, end = (self.builder.append_basic_block() for _ in range(2))
        switch = self.builder.switch(value.raw, rest)
        for constant in [*map(value.like, common), value]:
            block = rest if constant is value else self.builder.append_basic_block()
            if constant is not value:
                switch.add_case(constant.raw, block)
            self.builder.position_at_end(block)
            yield constant
            self.builder.branch(end)
        self.builder.position_at_end(end)

    def among(self, value: Value, choices: Sequence[int]) -> Iterator[int]:
        """Generate a loop's body once for each of the `choices`, one of which `value` must be."""
        branches = self.cases(value, choices[:-1])
        return (choice for _, choice in zip(branches, choices, strict=True))


def _exchange(first: Value, second: Value, width: int) -> tuple[Value, Value]:
    """Swap the odd `width`-lane groups of `first` with the even groups of `second`."""
    n = first.lanes
    low = [lane + n - width if lane & width else lane for lane in range(n)]
    return first.shuffle(second, low), first.shuffle(second, [lane + width for lane in low])


def transpose(vectors: Sequence[Value]) -> list[Value]:
    """Transpose n vectors of n lanes."""
    rows, width = list(vectors), len(vectors) // 2
    while width:
        for i in range(len(rows)):
            if not i & width:
                rows[i], rows[i + width] = _exchange(rows[i], rows[i + width], width)
        width //= 2
    return rows


def lane_sums(vectors: Sequence[Value]) -> Value:
    """One vector of the sums of n vectors of n lanes."""
    rows = list(vectors)
    while half := len(rows) // 2:
        pairs = [_exchange(rows[i], rows[i + half], half) for i in range(half)]
        rows = [low + high for low, high in pairs]
    return rows[0]


def vector_code(returns: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(code, *arguments)` into a function that kernels can call.

    Arrays arrive as `Memory`, integers as int64 `Value`s, and floats in their own precision.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, raws: Any) -> Any:
            code, arguments = Code(builder), list[Any]()
            for kind, raw in zip(signature.args, raws, strict=True):
                if isinstance(kind, types.Array):
                    data = context.make_array(kind)(context, builder, raw).data
                    arguments.append(Memory(code, data, context.get_data_type(kind.dtype)))
                else:
                    arguments.append(Value(code, raw))
            result = emit(code, *arguments)
            return context.get_dummy_value() if result is None else result.raw

        def typer(_: Any, *kinds: Any) -> Any:
            return returns(
                *(types.int64 if isinstance(k, types.Integer) else k for k in kinds)
            ), generate

        typer.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate


@_intrinsic
def viewed(_: Any, array: Any, dtype: Any) -> Any:
    """`array.view(dtype)` for a C-ordered array, without the checks that are slow to compile."""
    if array.layout != "C":
        return None
    result = array.copy(dtype=dtype.dtype)

    def generate(context: Any, builder: Any, _: Any, raws: Any) -> Any:
        old = context.make_array(array)(context, builder, raws[0])
        new = context.make_array(result)(context, builder)
        shape, strides = (cgutils.unpack_tuple(builder, part) for part in (old.shape, old.strides))
        before, after = (I64(kind.dtype.bitwidth // 8) for kind in (array, result))
        shape[-1], strides[-1] = builder.udiv(builder.mul(shape[-1], before), after), after
        data = builder.bitcast(old.data, new.data.type)
        populate_array(new, data, shape, strides, after, old.meminfo, old.parent)
        return impl_ret_borrowed(context, builder, result, new._getvalue())

    return result(array, dtype), generate


@intrinsic
def unreachable(_: Any, *arguments: Any) -> Any:
    """Takes the place of code that this CPU cannot compile, in a branch that never runs."""
    return types.void(types.StarArgTuple(arguments)), lambda context, *_: context.get_dummy_value()
