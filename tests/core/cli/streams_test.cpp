#include "core/check/fields.hpp"
#include "tests/core/cli/workspace.hpp"

namespace kernlet::test {
namespace {

std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Also has the files "raw" and "field.npy", of 30 x 1000 values.
struct Field : Workspace {
  HostArray values = [] {
    check::Random random(1);
    HostArray field = check::smooth_field(random, KL_F32, 30000);
    field.shape = {30, 1000};
    return field;
  }();
  std::string raw = write_file(folder / "raw", text_of(values.bytes));
  std::string npy = save_npy(folder / "field.npy", values);

  [[nodiscard]] std::string contents(const std::string& name) const { return read_file(folder / name); }
};

}  // namespace

TEST_CASE_METHOD(Field, "compress, inspect and decompress agree with the library") {
  const auto result = succeed("compress field.npy packed --rel 1e-3");
  const kl::Context cpu = cpu_context();
  const Bytes wanted = compress_on_host(cpu.get(), values.tensor(), compress_options(1e-3, KL_COMPRESS_OF_RANGE));
  CHECK((contents("packed") == text_of(wanted)));
  CHECK(result["ratio"] == 120000.0 / static_cast<double>(wanted.size()));
  CHECK((result["max_error"] <= result["bound"] && result["max_error"] > 0.98 * result["bound"].get<double>()));
  // Errors that are spread evenly over the bound have an RMS of bound / sqrt(3).
  CHECK(std::abs(result["psnr"].get<double>() - 64.8) < 0.1);
  CHECK(result["gb_per_s"] > 0);

  const auto listing = succeed("inspect packed");
  CHECK((listing["kind"] == "compressed" && listing["dtype"] == "f32" && listing["shape"] == values.shape &&
         listing["bound"] == result["bound"]));
  CHECK_THAT(run("inspect -", "cat packed |").out, has("f32 [30, 1000], 120.0 kB decoded"));

  const HostArray decoded = decompress_on_host(cpu.get(), wanted);
  succeed("decompress packed back.npy");
  CHECK((load_array(folder / "back.npy").bytes == decoded.bytes &&
         load_array(folder / "back.npy").shape == values.shape));
  for (const auto& [range, first, count] : {std::tuple{"8190:16400", 8190, 8210},
                                            {"29999:", 29999, 1},
                                            {":5", 0, 5},
                                            {"30000:30000", 30000, 0},
                                            {":", 0, 30000}}) {
    INFO(range);
    const std::string_view part = text_of(decoded.bytes).substr(size_t{4} * first, size_t{4} * count);
    succeed(formatted("decompress packed part --force --range {}", range));
    CHECK((contents("part") == part));
    CHECK((run(formatted("decompress - - --range {}", range), "cat packed |").out == part));
  }
  succeed("compress raw same --dtype f32 --shape 30x1000 --rel 1e-3");
  CHECK((contents("same") == contents("packed")));
}

TEST_CASE_METHOD(Workspace, "arrays of several segments give the same bytes through files and pipes") {
  check::Random random(2);
  HostArray values(KL_BF16, {4'300'001});
  check::repeat_into(values.bytes, check::activations(random, values.dtype, 10007).bytes);
  values.set(4'300'000, 5000);
  write_file(folder / "raw", text_of(values.bytes));
  const kl::Context cpu = cpu_context();
  for (const auto& [bound, flags] : {std::pair{"abs", 0}, {"rms", +KL_COMPRESS_OF_RMS}}) {
    const Bytes wanted = compress_on_host(cpu.get(), values.tensor(), compress_options(0.05, flags));
    const std::string arguments = formatted("--dtype bf16 --{} 0.05", bound);
    succeed("compress raw packed --force " + arguments);
    CHECK((read_file(folder / "packed") == text_of(wanted)));
    const Finished piped = run("compress - - " + arguments, "cat raw |");
    CHECK((piped.out == text_of(wanted)));
    CHECK_THAT(piped.err, has("Compressed bf16 [4300001]"));
    CHECK((run("decompress - -", "cat packed |").out == text_of(decompress_on_host(cpu.get(), wanted).bytes)));
  }
  CHECK(succeed("decompress packed last.npy --range 4300000:")["dtype"] == "f32");
  CHECK(load_array(folder / "last.npy").at(0) == values.at(4'300'000));
  check_failure("compress - out --dtype bf16 --rel 1e-3 --memory-limit 1MB",
                "too large to hold in memory (over 1000000 bytes), which a relative bound on a pipe", "cat raw |");
}

TEST_CASE_METHOD(Workspace, "npy files of any order, type and length are compressed") {
  const std::string big_endian("\x3C\0\x40\0\x42\0\x44\0\x45\0\x46\0", 12);
  write_file(folder / "odd.npy", npy_bytes("{'descr': '>f2', 'fortran_order': True, 'shape': (2, 3)}", big_endian));
  REQUIRE(run("compress - odd --abs 0", "cat odd.npy |").code == 0);
  succeed("decompress odd back --npy");
  const HostArray back = load_array(folder / "back");
  CHECK((back.shape == Shape{2, 3} && back.at(1) == 3 && back.at(3) == 2));

  for (const auto& [shape, count] : {std::pair{"()", 1}, {"(0,)", 0}, {"(4, 0)", 0}}) {
    write_file(folder / "in.npy", npy_bytes(formatted("{{'descr': '<f8', 'fortran_order': False, 'shape': {}}}", shape),
                                            std::string(size_t{8} * count, '\xFF')));
    const auto result = succeed("compress in.npy packed --rel 0.1 --force");
    CHECK((result["psnr"].is_null() && result["max_error"] == 0));
    CHECK(succeed("decompress packed out.npy --force")["shape"] == result["shape"]);
    CHECK((load_array(folder / "out.npy").bytes == load_array(folder / "in.npy").bytes));
  }
}

TEST_CASE_METHOD(Field, "inputs that do not fit their type or shape are refused") {
  write_file(folder / "ragged", "1234567");
  check_failure("compress ragged out --dtype f32 --abs 1", "its 7 bytes are not whole values of f32");
  check_failure("compress - out --dtype f32 --abs 1", "its 7 bytes are not whole values of f32", "cat ragged |");
  check_failure("compress raw out --dtype f64 --shape 30x1000 --abs 1",
                "it has 120000 bytes of values, and f64 of shape [30, 1000] takes 240000");
  check_failure("compress - out --dtype f32 --shape 30x1001 --abs 1", "takes 120120", "cat raw |");
  check_failure("compress - out --dtype f32 --shape 30x999 --abs 1", "it has at least", "cat raw |");
  check_failure("compress - out --abs 1", "takes 120000", "head -c 5000 field.npy |");
  check_failure("compress raw out --abs 1", "give their type with --dtype");
  check_failure("compress field.npy out --dtype f16 --abs 1", "it is an npy file with f32 of shape [30, 1000]");
  check_failure("compress field.npy raw --abs 1", "--force");
  check_failure("compress missing out --abs 1", "missing: cannot open it");
  check_failure("compress field.npy out --abs 0", "cannot write it", "ulimit -f 8;");
  for (const auto& [arguments, cause] : {std::pair{"compress field.npy out", "--abs"},
                                         {"compress field.npy out --abs 1 --rel 1", "--rel"},
                                         {"compress field.npy out --abs=-1", "the bound is -1"},
                                         {"compress field.npy out --rel nan", "the bound is nan"},
                                         {"compress raw out --abs 1 --dtype f32 --shape 30x", "is not a shape"},
                                         {"decompress packed out --range 5:2", "is not START:STOP"},
                                         {"decompress packed out --range 5", "is not START:STOP"},
                                         {"decompress packed out --dtype f32", "--from"},
                                         {"decompress packed out --from cuszp --mode plain", "requires"}}) {
    const Finished finished = run(arguments);
    CHECK(finished.code == 2);
    CHECK_THAT(finished.err, has(cause));
  }
}

TEST_CASE_METHOD(Field, "streams that are cut, altered or of a later version are refused") {
  succeed("compress field.npy packed --abs 0.01");
  const std::string stream = contents("packed");
  const auto altered = [&](size_t at, char mask) {
    std::string changed = stream;
    changed[at] = static_cast<char>(changed[at] ^ mask);
    return changed;
  };
  const std::pair<std::string, const char*> cases[] = {{stream.substr(0, stream.size() - 1), "it is cut short"},
                                                       {stream.substr(0, 20), "it is cut short inside its header"},
                                                       {stream + stream, "its stream ends"},
                                                       {altered(4, 2), "later version 3"},
                                                       {altered(30, 1), "it has a damaged header"},
                                                       {altered(70, 1), "it is damaged where its index"},
                                                       {altered(stream.size() - 9, 1), "it is damaged where it holds"},
                                                       {contents("raw"), "it is not a stream that kernlet compressed"}};
  for (const auto& [bytes, cause] : cases) {
    write_file(folder / "bad", bytes);
    check_failure("decompress bad out", cause);
    check_failure("decompress - out", cause, "cat bad |");
  }
  check_failure("decompress packed out --range 0:30001", "it holds 30000 values");
  check_failure("decompress packed out --range 30001:", "it holds 30000 values");
}

TEST_CASE_METHOD(Workspace, "cuSZp's streams decode to what cuSZp gives") {
  const std::string wanted = read_file(golden("cuszp/decoded.f32"));
  const auto command = [](const std::string& file, const char* mode, int count = 32845) {
    return formatted("decompress {} out --from cuszp --mode {} --dtype f32 --abs 0.01 --shape {}", file, mode, count);
  };
  for (const char* mode : {"fixed", "plain", "outlier"}) {
    succeed(command(golden(formatted("cuszp/{}.cuszp", mode)), mode) + " --force");
    CHECK((read_file(folder / "out") == wanted));
  }
  copy_of_golden("cuszp/outlier.cuszp", folder / "theirs");
  REQUIRE(run(command("-", "outlier") + " --force --range 300:32800", "cat theirs |").code == 0);
  CHECK((read_file(folder / "out") == wanted.substr(size_t{4} * 300, size_t{4} * 32500)));

  check_failure(command("theirs", "plain") + " --force",
                "is impossible for a cuSZp stream of 32845 values in this mode");
  check_failure(command("theirs", "outlier", 32768) + " --force", "it is too long");
  check_failure(command("theirs", "outlier", 32800) + " --force", "is impossible");
  check_failure(command("-", "outlier") + " --force", "it is cut short", "head -c 2500 theirs |");
}

}  // namespace kernlet::test
