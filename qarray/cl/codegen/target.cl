// CALL_BYTES: the widest vector that may be passed to the driver's library of built-in functions.
//
// PoCL's library is compiled beforehand. Before PoCL 3.1, a system's build may choose one for a wider target than the
// kernel's, and the two then disagree on how to pass a wide vector. So the compiler's own target is the limit,
// whatever the device reports. A driver that failed its trial at some width lacks that HAS_CALLS feature.

#if defined(HAS_CALLS_64) && (defined(__AVX512F__) || !defined(HAS_POCL))
#define CALL_BYTES 64
#elif defined(HAS_CALLS_32) && (defined(__AVX__) || !defined(HAS_POCL))
#define CALL_BYTES 32
#else
#define CALL_BYTES 16
#endif
