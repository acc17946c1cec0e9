// The curves, as data. Each is y^2 = x^3 + b, with G1 over a prime field and G2 on a twist over its extension.
//
// A group's numbers are plain, with c0 before c1. A point P of the curve is in the subgroup of order r exactly if
// eigenvalue P = (map_x conj(x), map_y conj(y)). That is Scott's test, and an eigenvalue of 0 says that every point is.
#pragma once

#include "plugins/addons/msm/kernels/math/field.hpp"

namespace kernlet::msm {

template <int kBits>
struct GroupData {
  using Element = Natural<kBits>[2];
  Element b;
  Element x;  // Of the generator.
  Element y;
  Natural<128> eigenvalue;
  Element map_x;
  Element map_y;
};

// Whose serialized points are whose. See encoding.hpp.
struct Customs {
  bool has_zcash_flags;
  bool arkworks_is_zcash;
};

struct Bn254 {
  static constexpr int kId = 1;
  static constexpr int kNonResidue = -1;
  static constexpr int kTwoAdicity = 1;
  static constexpr Customs kCustoms{.has_zcash_flags = false, .arkworks_is_zcash = false};

  static KL_PORTABLE constexpr Natural<256> hex(const char* digits) { return constants::from_hex<256>(digits); }
  static KL_PORTABLE constexpr Natural<256> value() {
    return hex("30644e72e131a029b85045b68181585d97816a916871ca8d3c208c16d87cfd47");
  }
  struct Order {
    static KL_PORTABLE constexpr Natural<256> value() {
      return constants::from_hex<256>("30644e72e131a029b85045b68181585d2833e84879b9709143e1f593f0000001");
    }
  };

  static KL_PORTABLE constexpr GroupData<256> g1() {
    return {.b = {{3}}, .x = {{1}}, .y = {{2}}, .eigenvalue = {}, .map_x = {}, .map_y = {}};
  }
  static KL_PORTABLE constexpr GroupData<256> g2() {
    return {.b = {hex("2b149d40ceb8aaae81be18991be06ac3b5b4c5e559dbefa33267e6dc24a138e5"),
                  hex("9713b03af0fed4cd2cafadeed8fdf4a74fa084e52d1852e4a2bd0685c315d2")},
            .x = {hex("1800deef121f1e76426a00665e5c4479674322d4f75edadd46debd5cd992f6ed"),
                  hex("198e9393920d483a7260bfb731fb5d25f1aa493335a9e71297e485b7aef312c2")},
            .y = {hex("12c85ea5db8c6deb4aab71808dcb408fe3d1e7690c43d37b4ce6cc0166fa7daa"),
                  hex("90689d0585ff075ec9e99ad690c3395bc4b313370b38ef355acdadcd122975b")},
            .eigenvalue = constants::from_hex<128>("6f4d8248eeb859fbf83e9682e87cfd46"),
            .map_x = {hex("2fb347984f7911f74c0bec3cf559b143b78cc310c2c3330c99e39557176f553d"),
                      hex("16c9e55061ebae204ba4cc8bd75a079432ae2a1d0b7c9dce1665d51c640fcba2")},
            .map_y = {hex("63cf305489af5dcdc5ec698b6e2f9b9dbaae0eda9c95998dc54014671a0135a"),
                      hex("7c03cbcac41049a0704b5a7ec796f2b21807dc98fa25bd282d37f632623b0e3")}};
  }
};

struct Bls381 {
  static constexpr int kId = 2;
  static constexpr int kNonResidue = -1;
  static constexpr int kTwoAdicity = 1;
  static constexpr Customs kCustoms{.has_zcash_flags = true, .arkworks_is_zcash = true};

  static KL_PORTABLE constexpr Natural<384> hex(const char* digits) { return constants::from_hex<384>(digits); }
  static KL_PORTABLE constexpr Natural<384> value() {
    return hex("1a0111ea397fe69a4b1ba7b6434bacd764774b84f38512bf6730d2a0f6b0f6241eabfffeb153ffffb9feffffffffaaab");
  }
  struct Order {
    static KL_PORTABLE constexpr Natural<256> value() {
      return constants::from_hex<256>("73eda753299d7d483339d80809a1d80553bda402fffe5bfeffffffff00000001");
    }
  };

  static KL_PORTABLE constexpr GroupData<384> g1() {
    return {
        .b = {{4}},
        .x = {hex("17f1d3a73197d7942695638c4fa9ac0fc3688c4f9774b905a14e3a3f171bac586c55e83ff97a1aeffb3af00adb22c6bb")},
        .y = {hex("8b3f481e3aaa0f1a09e30ed741d8ae4fcf5e095d5d00af600db18cb2c04b3edd03cc744a2888ae40caa232946c5e7e1")},
        .eigenvalue = constants::from_hex<128>("ac45a4010001a4020000000100000000"),
        .map_x = {hex("5f19672fdf76ce51ba69c6076a0f77eaddb3a93be6f89688de17d813620a00022e01fffffffefffe")},
        .map_y = {
            hex("1a0111ea397fe69a4b1ba7b6434bacd764774b84f38512bf6730d2a0f6b0f6241eabfffeb153ffffb9feffffffffaaaa")}};
  }
  static KL_PORTABLE constexpr GroupData<384> g2() {
    return {
        .b = {{4}, {4}},
        .x = {hex("24aa2b2f08f0a91260805272dc51051c6e47ad4fa403b02b4510b647ae3d1770bac0326a805bbefd48056c8c121bdb8"),
              hex("13e02b6052719f607dacd3a088274f65596bd0d09920b61ab5da61bbdc7f5049334cf11213945d57e5ac7d055d042b7e")},
        .y = {hex("ce5d527727d6e118cc9cdc6da2e351aadfd9baa8cbdd3a76d429a695160d12c923ac9cc3baca289e193548608b82801"),
              hex("606c4a02ea734cc32acd2b02bc28b99cb3e287e85a763af267492ab572e99ab3f370d275cec1da1aaa9075ff05f79be")},
        .eigenvalue = constants::from_hex<128>("d201000000010000"),
        .map_x =
            {{},
             hex("1a0111ea397fe699ec02408663d4de85aa0d857d89759ad4897d29650fb85f9b409427eb4f49fffd8bfd00000000aaad")},
        .map_y = {
            hex("6af0e0437ff400b6831e36d6bd17ffe48395dabc2d3435e77f76e17009241c5ee67992f72ec05f4c81084fbede3cc09"),
            hex("135203e60180a68ee2e9c448d77a2cd91c3dedd930b1cf60ef396489f61eb45e304466cf3e67fa0af1ee7b04121bdea2")}};
  }
};

struct Bls377 {
  static constexpr int kId = 3;
  static constexpr int kNonResidue = -5;
  static constexpr int kTwoAdicity = 46;
  static constexpr Customs kCustoms{.has_zcash_flags = true, .arkworks_is_zcash = false};

  static KL_PORTABLE constexpr Natural<384> hex(const char* digits) { return constants::from_hex<384>(digits); }
  static KL_PORTABLE constexpr Natural<384> value() {
    return hex("1ae3a4617c510eac63b05c06ca1493b1a22d9f300f5138f1ef3622fba094800170b5d44300000008508c00000000001");
  }
  // Of order 2^kTwoAdicity.
  static KL_PORTABLE constexpr Natural<384> root_of_unity() {
    return hex("1760d087df7548d365126d9c20ffe3048d30f2890d302805808bf7363e6bd3bf86b201b6386ae79ca9d610d94ff4419");
  }
  struct Order {
    static KL_PORTABLE constexpr Natural<256> value() {
      return constants::from_hex<256>("12ab655e9a2ca55660b44d1e5c37b00159aa76fed00000010a11800000000001");
    }
  };

  static KL_PORTABLE constexpr GroupData<384> g1() {
    return {
        .b = {{1}},
        .x = {hex("8848defe740a67c8fc6225bf87ff5485951e2caa9d41bb188282c8bd37cb5cd5481512ffcd394eeab9b16eb21be9ef")},
        .y = {hex("1914a69c5102eff1f674f5d30afeec4bd7fb348ca3e52d96d182ad44fb82305c2fe3d3634a9591afd82de55559c8ea6")},
        .eigenvalue = constants::from_hex<128>("452217cc900000010a11800000000001"),
        .map_x = {hex(
            "1ae3a4617c510eabc8756ba8f8c524eb8882a75cc9bc8e359064ee822fb5bffd1e945779fffffffffffffffffffffff")},
        .map_y = {
            hex("1ae3a4617c510eac63b05c06ca1493b1a22d9f300f5138f1ef3622fba094800170b5d44300000008508c00000000000")}};
  }
  static KL_PORTABLE constexpr GroupData<384> g2() {
    return {
        .b = {{},
              hex("10222f6db0fd6f343bd03737460c589dc7b4f91cd5fd889129207b63c6bf8000dd39e5c1ccccccd1c9ed9999999999a")},
        .x = {hex("18480be71c785fec89630a2a3841d01c565f071203e50317ea501f557db6b9b71889f52bb53540274e3e48f7c005196"),
              hex("ea6040e700403170dc5a51b1b140d5532777ee6651cecbe7223ece0799c9de5cf89984bff76fe6b26bfefa6ea16afe")},
        .y = {hex("690d665d446f7bd960736bcbb2efb4de03ed7274b49a58e458c282f832d204f2cf88886d8c7c2ef094094409fd4ddf"),
              hex("f8169fd28355189e549da3151a70aa61ef11ac3d591bf12463b01acee304c24279b83f5e52270bd9a1cdd185eb8f93")},
        .eigenvalue = constants::from_hex<128>("8508c00000000001"),
        .map_x = {hex("9b3af05dd14f6ec619aaf7d34594aabc5ed1347970dec00452217cc900000008508c00000000002"), {}},
        .map_y = {
            hex("1680a40796537cac0c534db1a79beb1400398f50ad1dec1bce649cf436b0f6299588459bff27d8e6e76d5ecf1391c63"),
            {}}};
  }
};

template <class OwnField>
struct Group {
  using Field = OwnField;
  using Curve = typename Field::Prime;
  using Number = typename Field::Base::Number;

  static constexpr int kId = 2 * (Curve::kId - 1) + Field::kDegree - 1;
  static constexpr GroupData<Number::kBits> kData = Field::kDegree == 1 ? Curve::g1() : Curve::g2();

  static KL_INLINE Field element(const Number (&plain)[2]) {
    Field value;
    KL_EACH_LIMB
    for (int i = 0; i < Field::kDegree; ++i) value.part(i) = Field::Base::from_plain(plain[i]);
    return value;
  }

  // Every point's check reads it, so it is converted when compiling.
  static KL_INLINE Field b() {
    constexpr Number kReal = constants::scaled(kData.b[0], Number::kBits, Modulus<Curve>::kValue);
    if constexpr (Field::kDegree == 1) {
      return {kReal};
    } else {
      constexpr Number kImaginary = constants::scaled(kData.b[1], Number::kBits, Modulus<Curve>::kValue);
      return {{kReal}, {kImaginary}};
    }
  }
};

}  // namespace kernlet::msm
