"""The core's constants and enumerations. The C++ headers describe them."""

from enum import IntEnum

from wholestore.bindings cimport core


class Element(IntEnum):
    BYTES = <int>core.Element.bytes
    BOOLEAN = <int>core.Element.boolean
    I8 = <int>core.Element.i8
    I16 = <int>core.Element.i16
    I32 = <int>core.Element.i32
    I64 = <int>core.Element.i64
    F16 = <int>core.Element.f16
    BF16 = <int>core.Element.bf16
    F32 = <int>core.Element.f32
    F64 = <int>core.Element.f64


class CodecKind(IntEnum):
    INT8 = <int>core.Codec.int8
    INT4 = <int>core.Codec.int4
    FP8 = <int>core.Codec.fp8


class Rule(IntEnum):
    SGD = <int>core.Rule.sgd
    MOMENTUM = <int>core.Rule.momentum
    ADAGRAD = <int>core.Rule.adagrad
    ROWWISE_ADAGRAD = <int>core.Rule.rowwise_adagrad
    RMSPROP = <int>core.Rule.rmsprop
    ADAM = <int>core.Rule.adam


SKIP_NEGATIVE = <int>core.kSkipNegative
SKIP_ABSENT = <int>core.kSkipAbsent
ABSENT_ID = core.kAbsent

SUMMARY_FIRST_OWNER = core.kFirstOwner

TALLY_SHAPE = (core.kStripes, core.kStripeWords)
TALLY_COUNTERS = core.kCounters

CACHE_WAYS = core.kWays
CACHE_SKETCH_BYTES_PER_SET = core.kSketchLine * core.kSketchLinesPerSet
CACHE_LAST_STAMP = core.kLastStamp

GRADIENT_CHUNK = core.kGradientChunk
HUGE_PAGE = core.kHugePage
