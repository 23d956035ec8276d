#pragma once

// Marks row logic that CPU loops and CUDA kernels share.
#ifdef __CUDACC__
#define WHOLESTORE_HD __host__ __device__
#else
#define WHOLESTORE_HD
#endif
