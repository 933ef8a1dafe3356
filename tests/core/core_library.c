/* Libraries that are loaded when first used. */
#include <errno.h>
#include <math.h>
#include <string.h>

#include "core/library.h"
#include "tests/harness/unit.h"

#define MATH_FUNCTIONS(X) X(floor) X(ceil)
#define OTHER_FUNCTIONS(X) X(floor) X(core_error)

CORE_LIBRARY_DECLARE(math, MATH_FUNCTIONS);
CORE_LIBRARY_DEFINE(math, MATH_FUNCTIONS, "libm.so.6", "libc6");
CORE_LIBRARY_DECLARE(absent, MATH_FUNCTIONS);
CORE_LIBRARY_DEFINE(absent, MATH_FUNCTIONS, "libferrule-absent.so.1", "libabsent1");
CORE_LIBRARY_DECLARE(old, OTHER_FUNCTIONS);
CORE_LIBRARY_DEFINE(old, OTHER_FUNCTIONS, "libm.so.6", "libc6");

UNIT_TEST(test_a_library_gives_each_function_by_name)
{
	CU_ASSERT_FATAL(math_load() == 0 && math_load() == 0);
	CU_ASSERT_EQUAL(math.floor(1.5), 1);
	CU_ASSERT_EQUAL(math.ceil(1.5), 2);
}

UNIT_TEST(test_a_missing_or_old_library_names_its_package)
{
	CU_ASSERT_EQUAL(absent_load(), -ELIBACC);
	CU_ASSERT_PTR_NOT_NULL(strstr(core_error(), "install the package libabsent1"));
	CU_ASSERT_EQUAL(old_load(), -ELIBBAD);
	CU_ASSERT_STRING_EQUAL(core_error(), "libm.so.6 lacks core_error; install a newer libc6");
	CU_ASSERT_EQUAL(old_load(), -ELIBBAD);
}
