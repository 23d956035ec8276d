#pragma once

#ifdef __CUDACC__
#define WHOLESTORE_HD __host__ __device__
#else
/// Marks row logic that CPU loops and CUDA kernels share.
#define WHOLESTORE_HD
#endif
