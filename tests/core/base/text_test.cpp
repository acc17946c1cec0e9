#include "core/base/text.hpp"

#include "tests/support/support.hpp"

namespace kernlet::test {

TEST_CASE("printable keeps real text and escapes the rest") {
  CHECK(printable("w\u00e4ight \u91cd \U0001F600") == "w\u00e4ight \u91cd \U0001F600");
  CHECK(printable("a\x1b[0m\n") == R"(a\x1b[0m\x0a)");
  CHECK(printable("\xc2\x9b") == R"(\xc2\x9b)");          // A C1 control.
  CHECK(printable("\xc0\xaf") == R"(\xc0\xaf)");          // Overlong.
  CHECK(printable("\xed\xa0\x80") == R"(\xed\xa0\x80)");  // A surrogate.
  CHECK(printable("\xe9\x87") == R"(\xe9\x87)");          // Cut short.
  CHECK(json_string("a\"b\\") == R"("a\"b\\")");
}

TEST_CASE("sizes that overflow are caught, even beside a zero") {
  CHECK(checked_size(Shape{3, 5}, 4) == 60);
  CHECK(checked_size(Shape{}, 4) == 4);
  CHECK(checked_size(Shape{7, 0}) == 0);
  CHECK_FALSE(checked_size(Shape{-1, -1}));
  CHECK_FALSE(checked_size(Shape{int64_t{1} << 32, int64_t{1} << 32}));
  CHECK_FALSE(checked_size(Shape{0, int64_t{1} << 40, int64_t{1} << 40}));
}

}  // namespace kernlet::test
