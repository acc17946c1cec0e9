// Matrix Market and smtx files: through the readers, the C API and the command.
#include <kernlet/files.h>

#include <cmath>
#include <regex>

#include "core/check/sparse_data.hpp"
#include "core/files/sparse_file.hpp"
#include "tests/core/cli/workspace.hpp"

namespace kernlet::test {
namespace {

using check::Numbers;

constexpr const char* kGeneral =
    "%%MatrixMarket matrix coordinate real general\n% A comment\n2 3 4\n2 3 -2.5\n1 2 1.0e+03\n2 1 4\n2 3 0.5\n";
constexpr const char* kSmtx = "3, 4, 4\n0 3 3 4 \n3 0 3 1 \n";

Numbers read_dense(const std::string& text, const char* name = "matrix") {
  const Folder folder;
  const HostSparse csr = files::read_sparse_file(write_file(folder / name, text)).csr();
  return check::numbers_of(expand_on_host(csr.view(), KL_F64));
}

std::string mtx(const std::string& rest) { return "%%MatrixMarket matrix " + rest; }

}  // namespace

TEST_CASE("every kind of Matrix Market file gives its matrix") {
  CHECK(read_dense(kGeneral) == Numbers{0, 1000, 0, 4, 0, -2});
  CHECK(read_dense(mtx("coordinate integer symmetric\n2 2 2\n1 1 7\n2 1 -3\n")) == Numbers{7, -3, -3, 0});
  CHECK(read_dense(mtx("coordinate pattern symmetric\n3 3 2\n1 2\n3 2")) == Numbers{0, 1, 0, 1, 0, 1, 0, 1, 0});
  CHECK(read_dense(mtx("coordinate real skew-symmetric\n2 2 1\n2 1 +.5\n")) == Numbers{0, -0.5, 0.5, 0});
  CHECK(read_dense(mtx("array real general\n2 3\n1\n2\n0\n4\n1e-999\n6.\n")) == Numbers{1, 0, 0, 2, 4, 6});
  CHECK(read_dense(mtx("coordinate unsigned-integer general\n1 2 1\n1 2 4000000000\n")) == Numbers{0, 4e9});
  CHECK(read_dense(mtx("array integer symmetric\n2 2\n1 2 3\n")) == Numbers{1, 2, 2, 3});
  CHECK(read_dense(mtx("array double skew-symmetric\n3 3\n1\n2\n3\n")) == Numbers{0, -1, -2, 1, 0, -3, 2, 3, 0});
  CHECK(read_dense(mtx("coordinate real general\n1 2 0\n")) == Numbers{0, 0});
  CHECK(read_dense(mtx("array real general\n0 2000000000\n")).empty());
}

TEST_CASE("an smtx file is a pattern, whose duplicates are summed") {
  CHECK(read_dense(kSmtx) == Numbers{1, 0, 0, 2, 0, 0, 0, 0, 0, 1, 0, 0});
  CHECK(read_dense("1, 2, 0\n0 0 \n\n") == Numbers{0, 0});
}

TEST_CASE("files as people save them read as clean ones do") {
  const std::pair<const char*, const char*> changes[] = {
      {"\n", "\r\n"},        {"\n", "\r"},
      {"^", "\xEF\xBB\xBF"}, {" ", "\t"},
      {"\n", " \n\n "},      {"\n$", ""},
      {"^", "\n\n"},         {"MatrixMarket matrix", "matrixmarket MATRIX"},
      {"e\\+03", "D+03"},    {"\n2 1", "\n% Between\n2 1"}};
  for (const char* clean : {kGeneral, kSmtx}) {
    for (const auto& [from, to] : changes) {
      INFO(from);
      CHECK(read_dense(std::regex_replace(clean, std::regex(from), to)) == read_dense(clean));
    }
  }
}

TEST_CASE("a faulty matrix is refused with its line") {
  const std::pair<std::string, const char*> cases[] = {
      {replaced(kGeneral, "2 1 4", "3 1 4"), "line 6: it has \"3\"; expected a row from 1 to 2"},
      {replaced(kGeneral, "2 1 4", "2 0 4"), "line 6: it has \"0\"; expected a column from 1 to 3"},
      {replaced(kGeneral, "2 1 4", "2 1"), "line 6: it ends early; expected a value"},
      {replaced(kGeneral, "2 1 4", "2 1 4 0"), "line 6: it has \"0\"; expected the end of the line"},
      {replaced(kGeneral, "-2.5", "-2,5"), "line 4: it has \"-2,5\"; expected a number"},
      {replaced(kGeneral, "e+03", "e+999"), "line 5: it has \"1.0e+999\""},
      {replaced(kGeneral, "2 3 4", "2 3 5"), "line 7: the file ends after 4 of the header's 5 entries"},
      {replaced(kGeneral, "2 3 4", "2 3 3"), "line 7: it follows the last of the header's 3 entries"},
      {replaced(kGeneral, "2 3 4", "2 3 4000000000000"), "line 3: it claims 4000000000000 entries"},
      {replaced(kGeneral, "real", "integer"), "line 4: it has \"-2.5\"; expected an integer"},
      {replaced(kGeneral, "real", "complex"), "line 1: it has \"complex\"; expected a field"},
      {replaced(kGeneral, "general", "symmetric"), "line 3: it has 2 x 3; a symmetric matrix is square"},
      {mtx("array real general\n2000000000 2000000000\n1\n"), "line 2: it claims"},
      {mtx("array real general\n1 1\n1 2\n"), "line 3: it follows the last"},
      {mtx("array pattern general\n1 1\n"), "line 1: a pattern cannot be an array"},
      {mtx("coordinate unsigned-integer general\n1 1 1\n1 1 -2\n"), "expected an unsigned integer"},
      {mtx("coordinate integer general\n1 1 1\n1 1 9007199254740993\n"), "less than 2^53"},
      {mtx("coordinate real skew-symmetric\n2 2 1\n2 2 1\n"), "line 3: it is on the diagonal"},
      {mtx("coordinate real symmetric\n2 2 2\n2 1 5\n1 2 5\n"),
       "line 4: it has row 1 and column 2, and another line has their mirror image"},
      {replaced(kSmtx, "3 0 3 1", "3 0 4 1"), "line 3: it has \"4\"; expected a column from 0 to 3"},
      {replaced(kSmtx, "0 3 3 4", "0 3 2 4"), "line 2: it has \"2\"; expected an offset from 3 to 4"},
      {replaced(kSmtx, "0 3 3 4", "0 3 3 3"), "line 2: it has \"3\"; expected an offset from 4 to 4"},
      {replaced(kSmtx, "3, 4, 4", "3, 4, 4000000000000"),
       "line 3: it has 4 columns; expected the header's 4000000000000"},
      {replaced(kSmtx, "3, 4, 4", "2000000000, 4, 4"), "line 2: it has 4 offsets; expected 2000000001"},
      {std::string(kSmtx) + "1\n", "line 4: it follows the columns"},
      {"hello\n", "not a Matrix Market or smtx file"}};
  for (const auto& [text, cause] : cases) CHECK_THROWS_WITH(read_dense(text), has(cause));
  CHECK_THROWS_WITH(read_dense("2 2 1\n1 1 1\n", "bare.mtx"), has("line 1: it has \"2\"; expected the banner"));
  CHECK_THROWS_WITH(read_dense("\x1F\x8B\x08", "packed.mtx.gz"), has("gzip data is damaged") || has("no zlib"));
}

TEST_CASE("the C API hands out a file's matrix as CSR") {
  const Folder folder;
  kl_file* file = nullptr;
  kl::check(kl_file_open(write_file(folder / "a.mtx", kGeneral).c_str(), nullptr, &file));
  auto entry = sized<kl_file_entry>();
  CHECK(outcome(kl_file_list(file, 0, &entry)) == "ok");
  CHECK(entry.flags == KL_FILE_SPARSE);
  CHECK(Shape(entry.shape, entry.shape + entry.rank) == Shape{2, 3});
  kl_tensor dense{};
  CHECK_THAT(outcome(kl_file_tensor(file, entry.name, &dense)), has("kl_file_sparse gives it"));
  for (int turn = 0; turn < 2; ++turn) {
    auto a = sized<kl_sparse>();
    kl::check(kl_file_sparse(file, entry.name, &a));
    CHECK(check::numbers_of(expand_on_host(a, KL_F32)) == Numbers{0, 1000, 0, 4, 0, -2});
    CHECK(outcome(kl_file_release(file, entry.name)) == "ok");
  }
  kl_file_close(file);
}

TEST_CASE("the command inspects, multiplies and times a matrix") {
  const Workspace space;
  write_file(space.folder / "a, b.mtx", kGeneral);
  const nlohmann::json facts = space.succeed("inspect 'a, b.mtx'");
  CHECK(facts["shape"] == Shape{2, 3});
  CHECK(
      (facts["stored_entries"] == 4 && facts["entries"] == 3 && facts["longest_row"] == 2 && facts["sparsity"] == 0.5));

  const auto product = [&](int32_t dtype, const Shape& shape, const Numbers& input, const std::string& more = "") {
    save_npy(space.folder / "b.npy", check::array_of(dtype, shape, input));
    space.succeed("spmm 'a, b.mtx' --input b.npy --output c.npy --force " + more);
    const HostArray c = load_array(space.folder / "c.npy");
    return std::tuple(c.dtype, c.shape, check::numbers_of(c));
  };
  CHECK(product(KL_F64, {3}, {1 + 0x1p-40, 2, 3}) == std::tuple(KL_F64, Shape{2}, Numbers{2000, -2 + 0x1p-38}));
  CHECK(product(KL_F16, {2, 3, 1}, {1, 2, 3, 0, 0, 1}, "--vector-length 8") ==
        std::tuple(KL_F16, Shape{2, 2, 1}, Numbers{2000, -2, 0, -2}));
  const Numbers quantized = std::get<Numbers>(product(KL_F32, {3, 2}, {7, 0, 1.4, -70, 3, 11}, "--bits 16x4"));
  CHECK(check::relative_error(quantized, {1000, -70000, 22, -20}) < 1e-7);
  save_npy(space.folder / "short.npy", HostArray(KL_F32, {2, 3}));
  space.check_failure("spmm 'a, b.mtx' --input short.npy --output d.npy", "expected [3] or [..., 3, N]");
  space.check_failure("spmm 'a, b.mtx' --input b.npy --output c.npy", "--force");

  write_file(space.folder / "cut.smtx", "3, 4, 4\n");
  const Finished sweep = space.run("bench sparse . --vector-length 2,8 --bits 4,16x8,f16 --columns 9 --csv");
  CHECK(sweep.code == 1);
  CHECK_THAT(sweep.err, has("cut.smtx: line 1"));
  CHECK(split(sweep.out, '\n').size() == 11);
  CHECK_THAT(sweep.out, has("chosen\n\"./a, b.mtx\",4,3,0.5,spmm,2,4x4,9,"));
}

TEST_CASE("the public matrices have their stated sizes, and their products are exact", "[may_skip]") {
  const char* data = std::getenv("KERNLET_TEST_DATA");
  if (data == nullptr) SKIP_CASE("KERNLET_TEST_DATA is not set");
  const std::pair<const char*, Shape> matrices[] = {{"cover.mtx", {7, 7, 12}},
                                                    {"jagmesh7.mtx", {1138, 1138, 7450}},
                                                    {"lp_afiro.mtx", {27, 51, 102}},
                                                    {"rn50_random_0.98_b2g3.smtx", {256, 2304, 16420}},
                                                    {"transformer_magnitude_0.9_dec0_ffn1.smtx", {2048, 512, 104857}},
                                                    {"transformer_vd_0.98_enc0_ffn2.smtx", {512, 2048, 0}}};
  for (const auto& [name, sizes] : matrices) {
    const HostSparse csr = files::read_sparse_file(formatted("{}/sparse/{}", data, name)).csr();
    const check::Entries entries = check::entries_of(csr.view());
    CHECK(Shape{entries.rows, entries.columns, entries.count()} == sizes);
    check::Random random(1);
    const HostArray values = check::random_array(random, KL_I8, {entries.count()});
    const HostArray input = check::random_array(random, KL_U8, {entries.columns, 3});
    const kl_sparse narrow = entries.with(values.tensor());
    const HostSparse vectors = convert_on_host(source_of(&narrow), {.vector_length = 4});
    const HostArray output(KL_I32, {entries.rows, 3});
    const kl_sparse a = vectors.view();
    const kl_tensor b = input.tensor();
    const kl_tensor c = output.tensor();
    kl::check(kl_spmm(cpu_context().get(), &a, &b, &c, nullptr, nullptr));
    CHECK(check::numbers_of(output) ==
          check::exact_spmm(entries, {1, 3, check::numbers_of(values), check::numbers_of(input)}).values);
  }
}

}  // namespace kernlet::test
