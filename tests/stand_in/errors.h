// The codes of HIP that the stand-in returns, and their names.
#pragma once

#define HIP_ERRORS(X)                         \
  X(hipSuccess, 0)                            \
  X(hipErrorInvalidValue, 1)                  \
  X(hipErrorOutOfMemory, 2)                   \
  X(hipErrorInvalidConfiguration, 9)          \
  X(hipErrorInvalidDevicePointer, 17)         \
  X(hipErrorInvalidMemcpyDirection, 21)       \
  X(hipErrorNoDevice, 100)                    \
  X(hipErrorInvalidDevice, 101)               \
  X(hipErrorInvalidImage, 200)                \
  X(hipErrorInvalidContext, 201)              \
  X(hipErrorNoBinaryForGpu, 209)              \
  X(hipErrorSharedObjectInitFailed, 303)      \
  X(hipErrorInvalidHandle, 400)               \
  X(hipErrorIllegalState, 401)                \
  X(hipErrorNotFound, 500)                    \
  X(hipErrorNotReady, 600)                    \
  X(hipErrorPeerAccessAlreadyEnabled, 704)    \
  X(hipErrorContextIsDestroyed, 709)          \
  X(hipErrorHostMemoryAlreadyRegistered, 712) \
  X(hipErrorHostMemoryNotRegistered, 713)     \
  X(hipErrorNotSupported, 801)                \
  X(hipErrorStreamCaptureUnsupported, 900)    \
  X(hipErrorStreamCaptureInvalidated, 901)    \
  X(hipErrorStreamCaptureMerge, 902)          \
  X(hipErrorStreamCaptureUnmatched, 903)      \
  X(hipErrorStreamCaptureUnjoined, 904)       \
  X(hipErrorStreamCaptureIsolation, 905)      \
  X(hipErrorStreamCaptureImplicit, 906)       \
  X(hipErrorCapturedEvent, 907)               \
  X(hipErrorStreamCaptureWrongThread, 908)

enum hipError_t : int {
#define ENUMERATOR(name, code) name = code,
  HIP_ERRORS(ENUMERATOR)
#undef ENUMERATOR
};

inline const char* name_of(hipError_t error) {
#define MATCH(name, code) \
  if (error == name) return #name;
  HIP_ERRORS(MATCH)
#undef MATCH
  return "hipErrorUnknown";
}
