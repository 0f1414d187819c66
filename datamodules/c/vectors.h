/* Vectors of 32 bytes, as AVX2 and as NEON, so that each loop is written once.
 *
 * A vector is two halves of 16 bytes. Zips, packs and shuffles work within each half. A number in a name is the width
 * of the elements in bits. */

#include <stdint.h>
#include <string.h>

#define INLINE WIDE __attribute__((always_inline)) static inline

#if defined(__x86_64__)

#include <immintrin.h>

/* Only functions with this mark use the newer instructions, and the module does not load without them. */
#define WIDE __attribute__((target("avx2,fma,bmi,bmi2")))
#define HAS_VECTORS                                                                                                    \
    (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi") &&               \
     __builtin_cpu_supports("bmi2"))

#define VECTORS "AVX2"

typedef __m256i Vector;

#define BINARY(name, x86, type, arm)                                                                                   \
    INLINE Vector name(Vector a, Vector b) { return _mm256_##x86(a, b); }
#define SHIFT(name, x86, type, arm)                                                                                    \
    INLINE Vector name(Vector a, int bits) { return _mm256_##x86(a, bits); }

INLINE Vector load(const void *at) { return _mm256_loadu_si256(at); }
INLINE Vector load_halves(const void *low, const void *high) { return _mm256_loadu2_m128i(high, low); }
INLINE Vector load_twice(const void *at) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(at)); }
INLINE Vector load_widened(const void *at) { return _mm256_cvtepu8_epi16(_mm_loadu_si128(at)); }
INLINE void store(void *at, Vector a) { _mm256_storeu_si256(at, a); }
INLINE void store_halves(void *low, void *high, Vector a) { _mm256_storeu2_m128i(high, low, a); }
INLINE Vector all32(int32_t value) { return _mm256_set1_epi32(value); }
INLINE Vector abs16(Vector a) { return _mm256_abs_epi16(a); }
INLINE uint32_t equal_bytes(Vector a, Vector b) { return _mm256_movemask_epi8(_mm256_cmpeq_epi8(a, b)); }
INLINE void store_scaled(float *at, Vector a, const float *scale, const float *shift) {
    _mm256_storeu_ps(at, _mm256_cvtepi32_ps(a) * _mm256_loadu_ps(scale) + _mm256_loadu_ps(shift));
}

#elif defined(__aarch64__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__

#include <arm_neon.h>

#define WIDE
#define HAS_VECTORS 1
#define VECTORS "NEON"

typedef struct {
    uint8x16_t low, high;
} Vector;

#define BINARY(name, x86, type, arm)                                                                                   \
    INLINE uint8x16_t name##_half(type##_t a, type##_t b) { return (uint8x16_t)(arm); }                                \
    INLINE Vector name(Vector a, Vector b) {                                                                           \
        return (Vector){name##_half((type##_t)a.low, (type##_t)b.low),                                                 \
                        name##_half((type##_t)a.high, (type##_t)b.high)};                                              \
    }
#define SHIFT(name, x86, type, arm)                                                                                    \
    INLINE Vector name(Vector a, int bits) {                                                                           \
        return (Vector){(uint8x16_t)((type##_t)a.low arm bits), (uint8x16_t)((type##_t)a.high arm bits)};              \
    }

INLINE Vector load_halves(const void *low, const void *high) { return (Vector){vld1q_u8(low), vld1q_u8(high)}; }
INLINE Vector load(const void *at) { return load_halves(at, (const uint8_t *)at + 16); }
INLINE Vector load_twice(const void *at) { return load_halves(at, at); }
INLINE Vector load_widened(const void *at) {
    uint8x16_t bytes = vld1q_u8(at);
    return (Vector){(uint8x16_t)vmovl_u8(vget_low_u8(bytes)), (uint8x16_t)vmovl_high_u8(bytes)};
}
INLINE void store_halves(void *low, void *high, Vector a) { vst1q_u8(low, a.low), vst1q_u8(high, a.high); }
INLINE void store(void *at, Vector a) { store_halves(at, (uint8_t *)at + 16, a); }
INLINE Vector all32(int32_t value) { return (Vector){(uint8x16_t)vdupq_n_s32(value), (uint8x16_t)vdupq_n_s32(value)}; }
INLINE Vector abs16(Vector a) {
    return (Vector){(uint8x16_t)vabsq_s16((int16x8_t)a.low), (uint8x16_t)vabsq_s16((int16x8_t)a.high)};
}
INLINE uint32_t equal_bytes(Vector a, Vector b) { /* each byte keeps its own bit, and three sums gather them */
    uint8x16_t own = (uint8x16_t)vdupq_n_u64(0x8040201008040201);
    uint8x16_t sums = vpaddq_u8(vceqq_u8(a.low, b.low) & own, vceqq_u8(a.high, b.high) & own);
    sums = vpaddq_u8(sums, sums);
    return vgetq_lane_u32((uint32x4_t)vpaddq_u8(sums, sums), 0);
}
INLINE void store_scaled(float *at, Vector a, const float *scale, const float *shift) {
    vst1q_f32(at, vcvtq_f32_s32((int32x4_t)a.low) * vld1q_f32(scale) + vld1q_f32(shift));
    vst1q_f32(at + 4, vcvtq_f32_s32((int32x4_t)a.high) * vld1q_f32(scale + 4) + vld1q_f32(shift + 4));
}

#else
#error "There are no loops for this processor. The package works without them."
#endif

BINARY(both, and_si256, uint8x16, a & b)
BINARY(either, or_si256, uint8x16, a | b)
BINARY(differing, xor_si256, uint8x16, a ^ b)
BINARY(only_second, andnot_si256, uint8x16, ~a & b)
BINARY(add8, add_epi8, uint8x16, a + b)
BINARY(add16, add_epi16, uint16x8, a + b)
BINARY(add32, add_epi32, uint32x4, a + b)
BINARY(add8_capped, adds_epu8, uint8x16, vqaddq_u8(a, b))
BINARY(sub16, sub_epi16, uint16x8, a - b)
BINARY(sub32, sub_epi32, uint32x4, a - b)
BINARY(min8, min_epu8, uint8x16, vminq_u8(a, b))
BINARY(greater16, cmpgt_epi16, int16x8, vcgtq_s16(a, b))
BINARY(times16, mullo_epi16, uint16x8, a * b)
/* a * b / 32768, rounded. */
BINARY(fraction16, mulhrs_epi16, int16x8, vqrdmulhq_s16(a, b))
/* Multiplies 16-bit numbers, and adds each pair of products in 32 bits. */
BINARY(dot_pairs, madd_epi16, int16x8, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
BINARY(right32_by, srav_epi32, int32x4, vshlq_s32(a, -b))
BINARY(zip_low8, unpacklo_epi8, uint8x16, vzip1q_u8(a, b))
BINARY(zip_high8, unpackhi_epi8, uint8x16, vzip2q_u8(a, b))
BINARY(zip_low16, unpacklo_epi16, uint16x8, vzip1q_u16(a, b))
BINARY(zip_high16, unpackhi_epi16, uint16x8, vzip2q_u16(a, b))
BINARY(zip_low32, unpacklo_epi32, uint32x4, vzip1q_u32(a, b))
BINARY(zip_high32, unpackhi_epi32, uint32x4, vzip2q_u32(a, b))
BINARY(zip_low64, unpacklo_epi64, uint64x2, vzip1q_u64(a, b))
BINARY(zip_high64, unpackhi_epi64, uint64x2, vzip2q_u64(a, b))
/* These clip: to signed 16 bits, and to 0..255. */
BINARY(pack16, packs_epi32, int32x4, vqmovn_high_s32(vqmovn_s32(a), b))
BINARY(pack8, packus_epi16, int16x8, vqmovun_high_s16(vqmovun_s16(a), b))
/* The bytes of `a` that the low four bits in `b` name, or 0 where `b` is negative. */
BINARY(shuffled, shuffle_epi8, uint8x16, vqtbl1q_u8(a, b & 0x8F))
SHIFT(left16, slli_epi16, uint16x8, <<)
SHIFT(right16, srli_epi16, uint16x8, >>)
SHIFT(right32, srai_epi32, int32x4, >>)

INLINE Vector pairs16(int first, int second) { return all32((uint16_t)first | (uint32_t)(uint16_t)second << 16); }
INLINE Vector all16(int value) { return pairs16(value, value); }
INLINE Vector all8(int value) { return all16((uint8_t)value * 0x0101); }
INLINE int is_zero(Vector a) { return equal_bytes(a, all8(0)) == UINT32_MAX; }

/* Sixteen constant bytes, in both halves. */
#define BYTES(...) load_twice((const int8_t[16]){__VA_ARGS__})
