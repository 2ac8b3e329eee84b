//! Random text for secrets, idempotency keys and ids.

/// 128 random bits as hexadecimal text.
pub fn random_token() -> std::io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(std::io::Error::other)?;
    Ok(hex::encode(bytes))
}
