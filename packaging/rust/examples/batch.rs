//! A batch of sums over the same points of BLS12-377. The arguments are the batch and the terms, as in `128 65536`.

use kernlet_msm::{Context, Curve, Encoding, Group, Points, ScalarEncoding, Scalars};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let sizes = std::env::args().skip(1).map(|each| each.parse()).collect::<Result<Vec<u64>, _>>()?;
    let (batch, terms) = (*sizes.first().unwrap_or(&4), *sizes.get(1).unwrap_or(&256));
    let group = Group::G1(Curve::Bls12_377);
    let context = Context::new()?;

    // Point i is i times the generator.
    let factors: Vec<[u64; 4]> = (0..terms).map(|i| [i, 0, 0, 0]).collect();
    let bytes = context.generate(Scalars::new(&factors, ScalarEncoding::LittleEndian)?, group)?;
    let points = Points::new(&bytes, group, Encoding::Montgomery)?;
    let limbs: Vec<[u64; 4]> = (0..batch * terms).map(|i| [i.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 4; 4]).collect();
    let scalars = Scalars::new(&limbs, ScalarEncoding::LittleEndian)?;

    for sum in context.msm_batch(batch as usize, scalars, points, Encoding::Arkworks)? {
        println!("{}", sum.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    }
    Ok(())
}
