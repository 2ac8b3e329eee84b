/* NCCL's types and operators under their numbers in nccl.h, for values that are small and normal. */
enum { UINT8 = 1, INT32 = 2, INT64 = 4, FLOAT16 = 6, FLOAT32 = 7, FLOAT64 = 8, BFLOAT16 = 9 };
enum { SUM = 0, PRODUCT = 1, MAX = 2, MIN = 3, AVERAGE = 4 };

typedef union { float value; uint32_t bits; } Float;

static size_t type_bytes(int type) {
    static const size_t bytes[] = {[UINT8] = 1, [INT32] = 4, [INT64] = 8, [FLOAT16] = 2, [FLOAT32] = 4, [FLOAT64] = 8, [BFLOAT16] = 2};
    return type >= 0 && type <= BFLOAT16 ? bytes[type] : 0;
}

static double combine(int op, double a, double b) {
    return op == PRODUCT ? a * b : op == MAX ? (a > b ? a : b) : op == MIN ? (a < b ? a : b) : a + b;
}

static double load(const void *data, int type, size_t at) {
    uint32_t half = type_bytes(type) == 2 ? ((const uint16_t *)data)[at] : 0;
    switch (type) {
    case UINT8: return ((const uint8_t *)data)[at];
    case INT32: return ((const int32_t *)data)[at];
    case INT64: return ((const int64_t *)data)[at];
    case FLOAT32: return ((const float *)data)[at];
    case FLOAT64: return ((const double *)data)[at];
    case BFLOAT16: return (Float){.bits = half << 16}.value;
    default: return (Float){.bits = (half & 0x8000) << 16 | (half & 0x7FFF) << 13}.value * 0x1p112;
    }
}

static void store(void *data, int type, size_t at, double value) {
    uint32_t bits = (Float){.value = type == FLOAT16 ? value * 0x1p-112 : value}.bits;
    switch (type) {
    case UINT8: ((uint8_t *)data)[at] = value; break;
    case INT32: ((int32_t *)data)[at] = value; break;
    case INT64: ((int64_t *)data)[at] = value; break;
    case FLOAT32: ((float *)data)[at] = value; break;
    case FLOAT64: ((double *)data)[at] = value; break;
    case BFLOAT16: ((uint16_t *)data)[at] = (bits + 0x8000) >> 16; break;
    default: ((uint16_t *)data)[at] = (bits >> 16 & 0x8000) | ((bits + 0x1000) >> 13 & 0x7FFF);
    }
}
