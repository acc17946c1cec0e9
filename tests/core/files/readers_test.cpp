#include "tests/support/checkpoints.hpp"

namespace kernlet::test {
namespace {

std::string bytes_of(const std::vector<float>& values, bool big_endian = false) {
  std::string bytes(reinterpret_cast<const char*>(values.data()), 4 * values.size());
  for (auto at = bytes.begin(); big_endian && at != bytes.end(); at += 4) std::reverse(at, at + 4);
  return bytes;
}

std::string entry(const char* name, const char* type, const char* shape, const char* offsets) {
  return formatted(R"("{}": {{"dtype": "{}", "shape": [{}], "data_offsets": [{}]}})", name, type, shape, offsets);
}

std::string with_entries(const std::string& entries) {
  return safetensors_bytes(formatted("{{{}}}", entries), "12345678");
}

std::string npy_header(const char* type, const char* order, const char* shape) {
  return formatted("{{'descr': {}, 'fortran_order': {}, 'shape': {}, }}\n", type, order, shape);
}

}  // namespace

TEST_CASE("npy reads the same in every version, byte order and axis order") {
  const Folder folder;
  const std::vector<float> by_rows = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const std::vector<float> by_columns = {0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11};
  for (const std::string& contents :
       {npy_bytes(npy_header("'<f4'", "False", "(2, 3, 2)"), bytes_of(by_rows)),
        npy_bytes(npy_header("'>f4'", "False", "(2L, 3L, 2L)"), bytes_of(by_rows, true), 2),
        npy_bytes(npy_header("'>f4'", "True", "(2,3,2,)"), bytes_of(by_columns, true), 3),
        npy_bytes(R"({"shape":(2,3,2),"fortran_order":True,"descr":"<f4"})", bytes_of(by_columns))}) {
    const files::TensorFile file = open_file(write_file(folder / "a", contents));
    const files::PlainTensor values("weight", file.tensors.at("weight"));
    CHECK(shape_text(shape_of(values.view())) == "[2, 3, 2]");
    CHECK(std::equal(by_rows.begin(), by_rows.end(), static_cast<const float*>(values.view().data)));
  }
}

TEST_CASE("a file that is damaged, or of another kind, is refused with the cause") {
  const Folder folder;
  const std::pair<std::string, const char*> cases[] = {
      {"", "it is empty"},
      {"hello", "not a safetensors, GGUF or npy"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"PK\x03\x04....data", "PyTorch pickle (.bin, .pt)"},
      {"\x80\x04\x95 a pickle", "it is a pickle"},
      {with_entries(entry("a\\u0000b", "U8", "1", "0, 1")), "holds a NUL"},
      {std::string(8, '\xff') + "{}", "the limit is 100000000"},
      {with_entries(entry("a", "F32", "2", "0, 8")).substr(0, 30), "cut short inside its header"},
      {with_entries(entry("a", "F32", "3", "0, 12")), "cut short, or damaged: tensor \"a\" ends 4 bytes past"},
      {with_entries(entry("a", "F32", "3", "0, 8")), "does not match F32 of shape [3]"},
      {with_entries(entry("a", "F32", "-2", "0, 8")), "lacks a valid"},
      {with_entries(entry("a", "F32", "2", "8, 0")), "lacks a valid"},
      {with_entries(entry("a", "F33", "2", "0, 8")), "unknown type F33"},
      {with_entries(entry("a", "U8", "4294967296, 4294967296", "0, 0")), "too large"},
      {with_entries(entry("a", "U8", "5", "0, 5") + "," + entry("b", "U8", "4", "4, 8")), "\"a\" and \"b\" overlap"},
      {with_entries(entry("a", "U8", "4", "0, 4") + "," + entry("a", "U8", "4", "4, 8")), "the key \"a\" twice"},
      {with_entries(R"("a": 1)"), "lacks a valid"},
      {with_entries(R"("__metadata__": {"a": 1})"), "metadata \"a\" is not a string"},
      {with_entries("\"a\": " + std::string(100000, '[')), "nested more than 64 deep"},
      {"\x93NUMPY\x01", "cut short inside its header"},
      {npy_bytes("{}", "", 4), "npy version 4"},
      {npy_bytes(npy_header("'<f4'", "False", "(3,)"), "12345678"),
       "cut short: F32 of shape [3] takes 12 bytes, and it has 8"},
      {npy_bytes(npy_header("'<f4'", "False", "(1,)"), "12345678"), "more than one array's data"},
      {npy_bytes(npy_header("'|O'", "False", "(1,)"), "12345678"), "(|O) are not plain numbers"},
      {npy_bytes(npy_header("[('a', '<f4')]", "False", "(2,)"), "12345678"), "(records) are not plain numbers"},
      {npy_bytes(npy_header("'<f4'", "1", "(2,)"), "12345678"), "lacks a valid shape or fortran_order"},
  };
  for (const auto& [contents, cause] : cases) {
    CHECK_THROWS_WITH(open_file(write_file(folder / "a", contents)), has(folder / "a: ") && has(cause));
  }
  CHECK_THROWS_WITH(open_file(folder.path()), has("it is a folder"));
  CHECK_THROWS_WITH(open_file(folder / "none"), has("No such file"));
}

TEST_CASE("a header with too many tensors is refused") {
  std::string entries;
  for (int i = 0; i <= 1'000'000; ++i) entries += formatted(R"("{}":0,)", i);
  const std::string contents = with_entries(entries);
  CHECK_THROWS_WITH(files::read_tensor_file({"a", contents}), has("more than the limit of 1000000 entries"));
}

}  // namespace kernlet::test
