"""64-bit integers as pairs of words, the low one first, for devices that have no such type."""

FUNCTIONS = """\
alias Pair = vec2<u32>;
fn pair_add(a: Pair, b: Pair) -> Pair { let low = a.x + b.x; return Pair(low, a.y + b.y + u32(low < a.x)); }
fn pair_subtract(a: Pair, b: Pair) -> Pair { return Pair(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn pair_negative(a: Pair) -> Pair { return pair_subtract(Pair(), a); }
fn pair_negated_if(a: Pair, sign: u32) -> Pair { return select(a, pair_negative(a), i32(sign) < 0); }
fn pair_multiply(a: Pair, b: Pair) -> Pair {
  let s = Pair(a.x & 0xffffu, a.x >> 16u);
  let t = Pair(b.x & 0xffffu, b.x >> 16u);
  let first = s.y * t.x + ((s.x * t.x) >> 16u);
  let second = s.x * t.y + (first & 0xffffu);
  return Pair(a.x * b.x, s.y * t.y + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}
fn pair_less(a: Pair, b: Pair) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }
fn pair_less_signed(a: Pair, b: Pair) -> bool { return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y); }
fn pair_shift_left(a: Pair, n: u32) -> Pair {
  let m = n & 31u;
  return select(Pair(a.x << m, (a.y << m) | ((a.x >> 1u) >> (31u - m))), Pair(0u, a.x << m), (n & 32u) != 0u);
}
fn pair_shift_right(a: Pair, n: u32) -> Pair {
  let m = n & 31u;
  return select(Pair((a.x >> m) | ((a.y << 1u) << (31u - m)), a.y >> m), Pair(a.y >> m, 0u), (n & 32u) != 0u);
}
fn pair_shift_right_signed(a: Pair, n: u32) -> Pair {
  let sign = Pair(u32(i32(a.y) >> 31u));
  return pair_shift_right(a ^ sign, n) ^ sign;
}
fn pair_divide(a: Pair, b: Pair) -> vec4<u32> {
  if (a.y | b.y) == 0u { return vec4(a.x / b.x, 0u, a.x % b.x, 0u); }
  var quotient = a;
  var rest = Pair();
  for (var bit = 0; bit < 64; bit++) {
    let overflows = i32(rest.y) < 0;
    rest = pair_shift_left(rest, 1u) | Pair(quotient.y >> 31u, 0u);
    quotient = pair_shift_left(quotient, 1u);
    if overflows || !pair_less(rest, b) { rest = pair_subtract(rest, b); quotient.x |= 1u; }
  }
  return vec4(quotient, rest);
}
fn pair_quotient(a: Pair, b: Pair) -> Pair { return pair_divide(a, b).xy; }
fn pair_modulo(a: Pair, b: Pair) -> Pair { return pair_divide(a, b).zw; }
fn pair_quotient_signed(a: Pair, b: Pair) -> Pair {
  return pair_negated_if(pair_quotient(pair_negated_if(a, a.y), pair_negated_if(b, b.y)), a.y ^ b.y);
}
fn pair_modulo_signed(a: Pair, b: Pair) -> Pair {
  return pair_subtract(a, pair_multiply(pair_quotient_signed(a, b), b));
}
// The top 32 bits, with the last set if any below them is, round as the whole does.
fn pair_to_float(a: Pair) -> f32 {
  let dropped = 32u - countLeadingZeros(a.y);
  let top = pair_shift_right(a, dropped);
  return f32(top.x | u32(any(pair_shift_left(top, dropped) != a))) * bitcast<f32>((127u + dropped) << 23u);
}
fn pair_to_float_signed(a: Pair) -> f32 {
  return bitcast<f32>(bitcast<u32>(pair_to_float(pair_negated_if(a, a.y))) | (a.y & 0x80000000u));
}
fn pair_from_float(x: f32) -> Pair {
  let bits = bitcast<u32>(x);
  let digits = Pair((bits & 0x7fffffu) | 0x800000u, 0u);
  let up = i32((bits >> 23u) & 0xffu) - 150;
  let size = select(pair_shift_left(digits, u32(up)), pair_shift_right(digits, u32(min(-up, 31))), up < 0);
  return pair_negated_if(size, bits);
}
"""

_SIGNED = ("quotient", "modulo", "less", "shift_right", "to_float")


def call(name: str, signed: bool, *arguments: str) -> str:
    return f"pair_{name}{'_signed' * (signed and name in _SIGNED)}({', '.join(arguments)})"
