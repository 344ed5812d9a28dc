// Shares a copy out among a block's threads, one axis at a time, so that no thread divides for each element.
#pragma once
#include "common/basics.cuh"

// Deals COUNT indices to at most AVAILABLE hands, in rounds of which at most BATCH are unrolled together.
template <int COUNT, int AVAILABLE, int BATCH>
struct Deal {
  static constexpr int HANDS = least(COUNT, AVAILABLE), ROUNDS = ceil_div(COUNT, HANDS);
  static constexpr int BATCHES = ceil_div(ROUNDS, BATCH), BATCH_ROUNDS = ceil_div(ROUNDS, BATCHES);

  // A thread's hand, where other deals have INNER hands that count faster, and OUTER ones that count slower.
  template <int INNER, int OUTER>
  DEVICE static u32 hand() {
    return HANDS == 1 ? 0 : OUTER == 1 ? threadIdx.x / INNER : threadIdx.x / INNER % HANDS;
  }

  template <class Body>
  DEVICE static void each(u32 hand, Body body) {
    ROLLED for (int batch = 0; batch < BATCHES; ++batch) {
      UNROLLED_FOR(round, BATCH_ROUNDS) if_dealt(hand, batch, round, body);
    }
  }

  // put(index, fetch(index)), with a whole batch fetched first, so that the loads' latencies overlap.
  template <class Fetch, class Put>
  DEVICE static void move(u32 hand, Fetch fetch, Put put) {
    ROLLED for (int batch = 0; batch < BATCHES; ++batch) {
      decltype(fetch(0)) held[BATCH_ROUNDS] = {};
      UNROLLED_FOR(round, BATCH_ROUNDS) if_dealt(hand, batch, round, [&](u32 index) { held[round] = fetch(index); });
      unrolled<BATCH_ROUNDS>(
          [&](int round) { if_dealt(hand, batch, round, [&](u32 index) { put(index, held[round]); }); });
    }
  }

  template <class Body>
  DEVICE static void if_dealt(u32 hand, int batch, int round, Body body) {
    const bool always = ((BATCHES - 1) * BATCH_ROUNDS + round + 1) * HANDS <= COUNT;
    const u32 index = hand + (batch * BATCH_ROUNDS + round) * HANDS;
    if (always || index < COUNT) body(index);
  }
};

// As take_digit, of a number known to be below LIMIT. It costs nothing if that leaves only one digit.
template <int RADIX, int LIMIT>
DEVICE u32 take_digit_below(u32& number) {
  if (LIMIT > RADIX) return take_digit(number, RADIX);
  const u32 digit = number;
  number = 0;
  return digit;
}
