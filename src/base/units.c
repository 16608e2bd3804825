/* Parses and formats sizes and durations, exactly and in any locale. */
#include "base/base.h"

#include <errno.h>
#include <string.h>

#define MINUTE_NS (60 * SECOND_NS)
#define HOUR_NS (60 * MINUTE_NS)
#define DAY_NS (24 * HOUR_NS)

/* Long text is cut short, so that the cause still fits on the line. */
#define QUOTED "\"%.64s\""

struct unit {
    const char *name;
    uint64_t value;
};

struct quantity {
    const char *noun, *examples, *smallest;
    const struct unit *units; /* in lower case, ended by one with no name */
};

static const struct unit size_units[] = {
    {"", 1},      {"b", 1},         {"k", KIB},        {"kb", KIB},        {"kib", KIB},
    {"m", MIB},   {"mb", MIB},      {"mib", MIB},      {"g", GIB},         {"gb", GIB},
    {"gib", GIB}, {"t", GIB << 10}, {"tb", GIB << 10}, {"tib", GIB << 10}, {NULL, 0},
};

static const struct unit duration_units[] = {
    {"", SECOND_NS},  {"ns", 1},          {"us", MICROSECOND_NS}, {"ms", MILLISECOND_NS}, {"s", SECOND_NS},
    {"m", MINUTE_NS}, {"min", MINUTE_NS}, {"h", HOUR_NS},         {"d", DAY_NS},          {NULL, 0},
};

static const struct quantity sizes = {"size", "512K, 64M, 1.5G or 2T", "a byte", size_units};
static const struct quantity shares = {"size", "64M, 1.5G or 25%", "a byte", size_units};
static const struct quantity durations = {"duration", "200ms, 5s, 2m or 1h", "a nanosecond", duration_units};

/* A decimal number stays as its digits: floating point would round, and strtod follows the locale. */
struct decimal {
    const char *whole, *fraction, *suffix;
    size_t whole_digits, fraction_digits;
};

static bool decimal_scan(const char *text, struct decimal *number)
{
    number->whole = text;
    number->whole_digits = strspn(text, "0123456789");
    text += number->whole_digits;
    number->fraction = text + (*text == '.');
    number->fraction_digits = strspn(number->fraction, "0123456789");
    text = number->fraction + number->fraction_digits;
    number->suffix = text + (text[0] == ' ' && text[1]);
    return number->whole_digits + number->fraction_digits > 0;
}

static bool has_fraction(const struct decimal *number)
{
    return strspn(number->fraction, "0") < number->fraction_digits;
}

static bool is_zero(const struct decimal *number)
{
    return strspn(number->whole, "0") == number->whole_digits && !has_fraction(number);
}

static bool decimal_whole(const struct decimal *number, uint64_t *whole)
{
    *whole = 0;
    for (size_t i = 0; i < number->whole_digits; i++)
        if (__builtin_mul_overflow(*whole, 10, whole) || __builtin_add_overflow(*whole, number->whole[i] - '0', whole))
            return false;
    return true;
}

/* One step of long multiplication, from the last digit back: (digit * unit + carry) / 10, without overflow. */
static uint64_t carry_digit(uint64_t carry, uint64_t digit, uint64_t unit)
{
    return digit * (unit / 10) + carry / 10 + (digit * (unit % 10) + carry % 10) / 10;
}

static uint64_t fraction_of(const struct decimal *number, uint64_t unit)
{
    uint64_t carry = 0;
    for (size_t i = number->fraction_digits; i-- > 0;)
        carry = carry_digit(carry, (uint64_t)(number->fraction[i] - '0'), unit);
    return carry;
}

/* Not strcasecmp: in a Turkish locale "KIB" is not "kib". */
static bool same_letters(const char *text, const char *lower)
{
    for (; *lower; text++, lower++)
        if (*text != *lower && *text != *lower - 'a' + 'A')
            return false;
    return !*text;
}

static int parse(const struct quantity *kind, const char *text, uint64_t *result, struct failure *failure)
{
    struct decimal number;
    if (text[0] == '-' && decimal_scan(text + 1, &number))
        return fail(failure, EINVAL, QUOTED " is negative; give a %s such as %s", text, kind->noun, kind->examples);
    if (!decimal_scan(text, &number))
        return fail(failure, EINVAL, QUOTED " is not a %s; give one such as %s", text, kind->noun, kind->examples);

    const struct unit *unit = kind->units;
    while (unit->name && !same_letters(number.suffix, unit->name))
        unit++;
    if (!unit->name)
        return fail(failure, EINVAL, QUOTED " is not a %s: " QUOTED " is not a unit; give one such as %s", text,
                    kind->noun, number.suffix, kind->examples);
    if (unit->value == 1 && has_fraction(&number))
        return fail(failure, EINVAL, QUOTED " has a fraction of %s; give a %s such as %s", text, kind->smallest,
                    kind->noun, kind->examples);

    uint64_t value;
    if (!decimal_whole(&number, &value) || __builtin_mul_overflow(value, unit->value, &value) ||
        __builtin_add_overflow(value, fraction_of(&number, unit->value), &value) || value > INT64_MAX)
        return fail(failure, ERANGE, QUOTED " is too large; give a %s such as %s", text, kind->noun, kind->examples);
    if (!value && !is_zero(&number))
        return fail(failure, ERANGE, QUOTED " is less than %s; give a %s such as %s", text, kind->smallest, kind->noun,
                    kind->examples);
    *result = value;
    return 0;
}

int units_parse_size(const char *text, uint64_t *bytes, struct failure *failure)
{
    return parse(&sizes, text, bytes, failure);
}

int units_parse_duration(const char *text, uint64_t *duration_ns, struct failure *failure)
{
    return parse(&durations, text, duration_ns, failure);
}

int units_parse_share(const char *text, uint64_t whole_bytes, uint64_t *bytes, struct failure *failure)
{
    struct decimal number;
    if (!decimal_scan(text, &number) || strcmp(number.suffix, "%") != 0)
        return parse(&shares, text, bytes, failure);

    uint64_t percent;
    if (!decimal_whole(&number, &percent) || percent > 100 || (percent == 100 && has_fraction(&number)))
        return fail(failure, ERANGE, QUOTED " is more than there is; give at most 100%%", text);
    uint64_t hundredths = carry_digit(fraction_of(&number, whole_bytes), percent % 10, whole_bytes);
    uint64_t value = carry_digit(hundredths, percent / 10, whole_bytes);
    if (!value && !is_zero(&number))
        return fail(failure, ERANGE, QUOTED " is less than a byte; give a size such as %s", text, shares.examples);
    *bytes = value;
    return 0;
}

static uint64_t nearest_tenths(uint64_t value, uint64_t unit)
{
    return value / unit * 10 + (value % unit * 10 + unit / 2) / unit;
}

/* In the first unit that gives a figure below the next one, so that nothing reads "1024 KiB". */
static struct units_text format_tenths(uint64_t value, const char *const *names, uint64_t step)
{
    uint64_t unit = 1;
    for (; names[1] && (value / unit >= step || nearest_tenths(value, unit) >= step * 10); names++)
        unit *= step;
    uint64_t tenths = nearest_tenths(value, unit);
    struct units_text out;
    if (tenths % 10)
        (void)snprintf(out.text, sizeof out.text, "%u.%u%s", (unsigned)(tenths / 10), (unsigned)(tenths % 10), *names);
    else
        (void)snprintf(out.text, sizeof out.text, "%u%s", (unsigned)(tenths / 10), *names);
    return out;
}

struct units_text units_format_size(uint64_t bytes)
{
    static const char *const names[] = {" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB", NULL};
    return format_tenths(bytes, names, KIB);
}

struct units_text units_format_duration(uint64_t duration_ns)
{
    static const char *const names[] = {"ns", "us", "ms", "s", NULL};
    static const struct unit units[] = {{"d", DAY_NS}, {"h", HOUR_NS}, {"m", MINUTE_NS}, {"s", SECOND_NS}};
    if (!duration_ns)
        return (struct units_text){"0s"};
    if (duration_ns < MINUTE_NS)
        return format_tenths(duration_ns, names, 1000);

    const struct unit *unit = units;
    while (duration_ns < unit->value)
        unit++;
    unsigned major = (unsigned)(duration_ns / unit->value);
    unsigned minor = (unsigned)(duration_ns % unit->value / unit[1].value);
    struct units_text out;
    if (minor)
        (void)snprintf(out.text, sizeof out.text, "%u%s %u%s", major, unit->name, minor, unit[1].name);
    else
        (void)snprintf(out.text, sizeof out.text, "%u%s", major, unit->name);
    return out;
}
