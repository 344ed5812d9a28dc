// What every pooling kernel derives from the planner's INDICES.
#pragma once
#include "common/reducer.cuh"

constexpr bool LOCATED = INDICES != Indices::None;
using Index = Either<INDICES == Indices::Tap, u8, i64>;
