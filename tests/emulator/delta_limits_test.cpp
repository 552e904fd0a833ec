// A size that is too slow for the sanitized programs.
#include <algorithm>
#include <cmath>

#include "emulator_fixture.h"
#include "linear_attention/delta_call.h"

namespace amaxis::emulator {
namespace {

using EmulatedDeltaRule = EmulatorTest;

// More sequences times heads than a grid's second or third axis holds, on tensor cores.
TEST_F(EmulatedDeltaRule, ManySequencesOfManyHeadsLaunch) {
  Context ctx(Device::cuda());
  test::DeltaSizes sizes{
      .offsets = std::vector<std::int64_t>(2051), .heads = 32, .key_size = 8, .value_size = 8};
  sizes.offsets.back() = 2;
  test::DeltaCall call(ctx, sizes, test::DeltaValues(sizes));
  call.run();
  const auto state_of = [&](const TensorView& states, std::int64_t sequence) {
    return to_floats(ctx, states.select(0, sequence));
  };
  EXPECT_EQ(state_of(call.results[test::DeltaCall::final_state], 2048),
            state_of(call.inputs.initial_state, 2048));
  EXPECT_EQ(state_of(call.results[test::DeltaCall::dinitial_state], 2048),
            state_of(call.upstream.final_state, 2048));
  EXPECT_TRUE(std::ranges::all_of(to_floats(ctx, call.results[test::DeltaCall::dv]),
                                  [](float value) { return std::isfinite(value); }));
}

}  // namespace
}  // namespace amaxis::emulator
