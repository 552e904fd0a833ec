#include "amaxis/core/tensor_file.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "amaxis/core/error.h"
#include "support/device_test.h"

namespace amaxis::test {
namespace {

using Bytes = std::vector<std::byte>;

constexpr DType kAllTypes[] = {DType::f32,  DType::f16, DType::bf16, DType::e4m3,
                               DType::e5m2, DType::u8,  DType::i32,  DType::i64};

TensorFile random_file(std::uint32_t seed) {
  std::mt19937 random(seed);
  Context host(Device::cpu());
  TensorFile file;
  const std::string names[] = {"", "w", "a.b", "quo\"te\\", "\n\x1b", "größe", "😀"};
  for (const std::string& name : names) {
    if (random() % 4 == 0) file.metadata()[name] = names[random() % std::size(names)];
    if (random() % 2 == 0) continue;
    std::vector<std::int64_t> sizes(random() % 4);
    for (std::int64_t& size : sizes)
      size = random() % 4;
    std::vector<std::uint64_t> data(27);
    std::generate(data.begin(), data.end(), std::mt19937_64(random()));
    const DType dtype = kAllTypes[random() % std::size(kAllTypes)];
    file.put(host, name, TensorView(data.data(), dtype, Device::cpu(), Shape(sizes)));
  }
  return file;
}

// Whether `got` has the same tensors and all of the metadata. Damage to the checksum's own key
// leaves one more entry.
bool has_contents_of(const TensorFile& got, const TensorFile& expected) {
  if (got.names() != expected.names()) return false;
  for (const std::string& name : expected.names()) {
    const TensorView a = got.at(name);
    const TensorView b = expected.at(name);
    if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
    if (!std::equal(a.data<char>(), a.data<char>() + a.bytes(), b.data<char>())) return false;
  }
  return std::ranges::includes(got.metadata(), expected.metadata());
}

bool is_refused_or_harmless(const Bytes& bytes, const TensorFile& original) {
  TensorFile parsed;
  try {
    parsed = TensorFile::parse(bytes);
  } catch (const Error&) {
    return true;
  }
  return has_contents_of(parsed, original);
}

Bytes file_with(std::string_view header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  Bytes bytes(sizeof length + length + data_bytes);
  std::memcpy(bytes.data(), &length, sizeof length);
  std::memcpy(bytes.data() + sizeof length, header.data(), length);
  return bytes;
}

std::string entry(const char* name, const char* dtype, const char* shape, const char* offsets) {
  return std::string("\"") + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

TensorFile parse_entries(const std::string& entries, std::size_t data_bytes) {
  return TensorFile::parse(file_with("{" + entries + "}", data_bytes));
}

TEST(TensorFile, RandomFilesRoundTrip) {
  for (std::uint32_t seed = 0; seed < 200; ++seed) {
    const TensorFile file = random_file(seed);
    const Bytes bytes = file.serialize();
    const TensorFile parsed = TensorFile::parse(bytes);
    EXPECT_TRUE(has_contents_of(parsed, file)) << seed;
    EXPECT_EQ(parsed.metadata(), file.metadata()) << seed;
    EXPECT_EQ(parsed.serialize(), bytes) << seed;
  }
}

TEST(TensorFile, EveryTruncationIsRefused) {
  for (std::uint32_t seed = 0; seed < 5; ++seed) {
    const Bytes bytes = random_file(seed).serialize();
    for (std::size_t length = 0; length < bytes.size(); ++length) {
      EXPECT_REFUSED(TensorFile::parse(std::span(bytes).first(length)), "truncated") << length;
    }
  }
}

TEST(TensorFile, EveryFlippedBitIsDetectedOrHarmless) {
  for (std::uint32_t seed = 0; seed < 2; ++seed) {
    const TensorFile file = random_file(seed);
    Bytes bytes = file.serialize();
    for (std::size_t bit = 0; bit < bytes.size() * 8; ++bit) {
      bytes[bit / 8] ^= std::byte(1 << bit % 8);
      EXPECT_TRUE(is_refused_or_harmless(bytes, file)) << "seed " << seed << ", bit " << bit;
      bytes[bit / 8] ^= std::byte(1 << bit % 8);
    }
  }
}

TEST(TensorFile, EveryRandomEditIsDetectedOrHarmless) {
  for (std::uint32_t seed = 0; seed < 3000; ++seed) {
    const TensorFile file = random_file(seed % 50);
    Bytes bytes = file.serialize();
    std::mt19937 random(seed);
    const auto place = [&] { return bytes.begin() + random() % bytes.size(); };
    const auto target = place();
    const std::byte other = *place();
    switch (seed / 50 % 4) {
      case 0: *target = static_cast<std::byte>(random()); break;
      case 1: *target = other; break;
      case 2: bytes.insert(target, other); break;
      default: bytes.erase(target);
    }
    EXPECT_TRUE(is_refused_or_harmless(bytes, file)) << seed;
  }
}

TEST(TensorFile, RefusesMalformedHeaders) {
  const std::string a = entry("a", "F32", "1", "0,4") + ",";
  const std::tuple<std::string, std::size_t, const char*> cases[] = {
      {a + entry("b", "F32", "1", "2,6"), 6, "overlaps"},
      {a + entry("b", "F32", "1", "0,4"), 4, "overlaps"},
      {a + entry("b", "F32", "1", "8,12"), 12, "gap"},
      {a + entry("a", "F32", "1", "4,8"), 8, "repeated"},
      {entry("a", "F32", "1", "0,4"), 5, "stray"},
      {entry("a", "F32", "2", "0,4"), 4, "expected 8 bytes"},
      {entry("a", "F32", "1", "4,0"), 4, "data_offsets"},
      {entry("a", "F32", "1", "0,4,8"), 4, "data_offsets"},
      {entry("a", "F32", "-1,-1", "0,4"), 4, "shape"},
      {entry("a", "F32", "1.0", "0,4"), 4, "shape"},
      {entry("a", "U8", "18446744073709551615", "0,0"), 0, "shape"},
      {entry("a", "U8", "4294967296,4294967296", "0,0"), 0, "too large"},
      {entry("a", "U8", "0,4294967296,4294967296", "0,0"), 0, "too large"},
      {entry("a", "U8", "1099511627776", "0,1099511627776"), 4, "truncated"},
      {entry("a", "F4", "3", "0,1"), 1, "whole bytes"},
      {entry("a", "F33", "1", "0,4"), 4, "F33"},
      {R"("a":{"dtype":"F32","shape":[1]})", 4, "data_offsets"},
      {R"("a":7)", 0, "expected an object"},
      {R"("__metadata__":{"k":1})", 0, "__metadata__.k"},
      {R"("__metadata__":[])", 0, "__metadata__"},
      {"\"\xFF\":1", 0, "UTF-8"},
      {R"("a":)" + std::string(100'000, '['), 0, "nested deeper"},
      {std::string(2'000'000, '\n') + "x", 0, "line breaks"},
      {std::string(32 << 20, ' '), 0, "a header of at most"},
      {std::string("}\0{", 3), 0, "zero byte"},
  };
  for (const auto& test : cases) {
    EXPECT_REFUSED(parse_entries(std::get<0>(test), std::get<1>(test)), std::get<2>(test));
  }
  EXPECT_REFUSED(TensorFile::parse(file_with("[]", 0)), "expected an object");
  EXPECT_REFUSED(TensorFile::parse(Bytes(64, std::byte{0xFF})), "not a safetensors file");
}

TEST(TensorFile, CarriesTensorsThatItCannotView) {
  const TensorFile file =
      parse_entries(entry("w", "F32", "", "3,7") + "," + entry("mask", "BOOL", "3", "0,3") + "," +
                        entry("deep", "U8", "1,1,1,1,1,1,0", "3,3") + R"(,"__metadata__":null)",
                    7);
  const TensorFile again = TensorFile::parse(file.serialize());
  EXPECT_EQ(again.names(), (std::vector<std::string>{"deep", "mask", "w"}));
  EXPECT_EQ(*again.at("w").data<float>(), 0.0f);
  EXPECT_REFUSED(again.at("mask"), "mask", "BOOL");
  EXPECT_REFUSED(again.at("deep"), "deep", "axes");
  EXPECT_REFUSED(again.at("absent"), "no tensor 'absent'");
}

class TensorFilePut : public DeviceTest {};
AMAXIS_ON_EVERY_DEVICE(TensorFilePut);

TEST_P(TensorFilePut, CopiesFromTheDeviceAndReplacesByName) {
  TensorFile file;
  file.put(ctx(), "w", tensor({1, 2, 3}, DType::bf16, {3}));
  const TensorFile before = file;
  file.put(ctx(), "w", tensor({4, 5}, DType::f32, {2, 1}));
  EXPECT_EQ(floats(before.at("w")), (std::vector<float>{1, 2, 3}));
  EXPECT_EQ(floats(file.at("w")), (std::vector<float>{4, 5}));
  EXPECT_TRUE(file.at("w").is_read_only());
}

TEST_P(TensorFilePut, RefusesWhatAFileCannotHold) {
  TensorFile file;
  const Tensor w = random(DType::f32, {2, 3}, 1);
  EXPECT_REFUSED(file.put(ctx(), "w", w.transpose(0, 1)), "contiguous");
  EXPECT_REFUSED(file.put(ctx(), "__metadata__", w), "name");
  EXPECT_REFUSED(file.put(ctx(), "\xFF", w), "UTF-8");
  EXPECT_TRUE(file.names().empty());
}

}  // namespace
}  // namespace amaxis::test
