/* Limits on memory, which a fuzzer's small inputs must be able to reach. */
#pragma once

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
#define BOUND(usual, when_fuzzed) (when_fuzzed)
#else
#define BOUND(usual, when_fuzzed) (usual)
#endif
