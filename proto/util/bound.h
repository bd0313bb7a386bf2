/* BOUND() shrinks a memory limit in fuzzing builds, so that small inputs can reach it. */
#pragma once

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
#define BOUND(usual, when_fuzzed) (when_fuzzed)
#else
#define BOUND(usual, when_fuzzed) (usual)
#endif
