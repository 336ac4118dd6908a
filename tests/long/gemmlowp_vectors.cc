// Prints tests/fixtures/gemmlowp.json: what gemmlowp itself gives for random inputs. With Debian's libgemmlowp-dev:
//
//     g++ -DGEMMLOWP_ALLOW_SLOW_SCALAR_FALLBACK -pthread gemmlowp_vectors.cc -o vectors && ./vectors

#include <gemmlowp/public/gemmlowp.h>

#include <cstdio>
#include <random>
#include <vector>

using namespace gemmlowp;

std::mt19937 bits(0);

int below(int n) { return bits() % n; }

// Of any magnitude, and often an end of the range or a power of two, where ties are.
std::int32_t awkward() {
    const std::int32_t ends[] = {INT32_MIN, INT32_MAX, 1 << 30, -(1 << 30), 0, 1, -1};
    return below(4) ? std::int32_t(bits()) >> below(32) : ends[below(7)];
}

template <typename T> void print(const char *name, const std::vector<T> &x, int columns) {
    std::printf("\"%s\":[[", name);
    for (size_t i = 0; i < x.size(); i++) std::printf("%s%d", !i ? "" : i % columns ? "," : "],[", int(x[i]));
    std::printf("]],");
}

void product(int m, int k, int n) {
    std::vector<std::uint8_t> a(m * k), b(k * n), result(m * n);
    std::vector<std::int32_t> acc(m * n);
    for (auto &x : a) x = below(256);
    for (auto &x : b) x = below(256);
    const int a_offset = -below(256), b_offset = -below(256), times = 1 + below(60);
    const MatrixMap<const std::uint8_t, MapOrder::RowMajor> left(a.data(), m, k), right(b.data(), k, n);
    MatrixMap<std::int32_t, MapOrder::RowMajor> sums(acc.data(), m, n);
    MatrixMap<std::uint8_t, MapOrder::RowMajor> out(result.data(), m, n);
    GemmContext context;
    GemmWithOutputPipeline<std::uint8_t, std::int32_t, DefaultL8R8BitDepthParams>(
        &context, left, right, &sums, a_offset, b_offset, std::make_tuple());
    const int added = -*std::min_element(acc.begin(), acc.end());
    int shift = 1;
    while ((*std::max_element(acc.begin(), acc.end()) + added) * times >> shift > 300) shift++;
    Gemm<std::uint8_t, DefaultL8R8BitDepthParams>(&context, left, right, &out, a_offset, b_offset, added, times, shift);
    std::printf("{");
    print("a", a, k), print("b", b, n), print("acc", acc, n), print("result", result, n);
    std::printf("\"a_offset\":%d,\"b_offset\":%d,\"output_offset\":%d,\"output_mult_int\":%d,\"shift\":%d}",
                a_offset, b_offset, added, times, shift);
}

int main() {
    std::printf("{\"source\":\"outputs of google/gemmlowp, printed by tests/long/gemmlowp_vectors.cc\",\n");
    std::printf("\"fixed_point\":[");  // the accumulator, multiplier, right shift, offset, result and scaled value
    for (int i = 0; i < 400; i++) {
        const std::int32_t acc = awkward(), multiplier = awkward(), shift = below(32), offset = below(256);
        const std::int32_t scaled = RoundingDivideByPOT(SaturatingRoundingDoublingHighMul(acc, multiplier), shift);
        const long result = std::min(std::max(long(scaled) + offset, 0L), 255L);
        std::printf("%s[%d,%d,%d,%d,%ld,%d]", i ? "," : "", acc, multiplier, shift, offset, result, scaled);
    }
    std::printf("],\n\"legacy_gemm\":[");
    product(2, 3, 2), std::printf(",\n"), product(5, 17, 3), std::printf(",\n"), product(4, 32, 19);
    std::printf("]}\n");
}
