use kernlet_msm::{Checks, Context, Curve, Encoding, Error, Group, Points, ScalarEncoding, Scalars};

const GROUP: Group = Group::G2(Curve::Bls12_381);

fn limbs(values: &[u64]) -> Vec<[u64; 4]> {
    values.iter().map(|&each| [each, 0, 0, 0]).collect()
}

fn plain(values: &[[u64; 4]]) -> Scalars<'_> {
    Scalars::new(values, ScalarEncoding::LittleEndian).unwrap()
}

fn multiples(context: &Context, factors: &[u64]) -> Vec<u8> {
    context.generate(plain(&limbs(factors)), GROUP).unwrap()
}

#[test]
fn sums_with_shared_separate_and_prepared_points() {
    let context = Context::new().unwrap();
    let (bytes, scalars) = (multiples(&context, &[1, 10, 100, 1000]), limbs(&[1, 2, 3, 4]));
    let all = Points::new(&bytes, GROUP, Encoding::Montgomery).unwrap();
    let two = Points::new(&bytes[..384], GROUP, Encoding::Montgomery).unwrap();
    let batch = |points| context.msm_batch(2, plain(&scalars), points, Encoding::Montgomery).unwrap().concat();
    let prepared = context.prepare(all, 5 * bytes.len()).unwrap();
    assert_eq!(batch(two), multiples(&context, &[21, 43]));
    assert_eq!(batch(all), multiples(&context, &[21, 4300]));
    assert_eq!(batch(prepared.points()), batch(all));
    assert_eq!(context.msm(plain(&scalars), all, Encoding::Montgomery).unwrap(), multiples(&context, &[4321]));
}

#[test]
fn structs_with_a_flag_are_read_in_place() {
    #[repr(C, align(8))]
    #[derive(Clone, Copy)]
    struct Affine([u8; 192], bool);

    let context = Context::new().unwrap();
    let seven = multiples(&context, &[7]).try_into().unwrap();
    let structs = [Affine(seven, true), Affine(seven, false)];
    let points = Points::new(&structs, GROUP, Encoding::Flagged).unwrap();
    assert_eq!(context.msm(plain(&limbs(&[5, 3])), points, Encoding::Montgomery).unwrap(), multiples(&context, &[21]));
}

#[test]
fn errors_name_their_cause() {
    let context = Context::with_options("cpu", "1MiB").unwrap();
    let mut bytes = multiples(&context, &[1, 2]);
    bytes[192] ^= 1;
    let points = Points::new(&bytes, GROUP, Encoding::Montgomery).unwrap();
    let error = context.convert(points, Encoding::Zcash).unwrap_err();
    assert_eq!((error.status, error.message.as_str()), (Error::BAD_DATA, "kl_run: point 1 is not on the curve"));
    assert_eq!(context.convert(points.with_checks(Checks::Trusted), Encoding::Zcash).unwrap().len(), 192);
    assert_eq!(context.msm(plain(&limbs(&[1])), points, Encoding::Eip).unwrap_err().status, Error::INVALID);
    assert!(Points::new(&[[0u64; 12]], GROUP, Encoding::Montgomery).is_err());
    assert!(Context::with_options("tpu", "").is_err());
}
