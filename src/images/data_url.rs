//! Images as text: `data:` URLs and their base64.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::{Format, check_bytes};
use crate::error::{Result, ensure, error};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The base64 in a URL. Its media type is not read, since clients often give the wrong one.
pub(super) fn payload(url: &str) -> Result<&str> {
    let example = "data:image/png;base64,...";
    let url = url.trim_start();
    ensure!(
        url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")),
        InvalidInput,
        "an image must be sent as data, as in `{example}`; no URL is fetched and no file is opened"
    );
    let is_base64 = |head: &str| head.rsplit(';').next().is_some_and(|it| it.trim().eq_ignore_ascii_case("base64"));
    match url.split_once(',') {
        Some((head, payload)) if is_base64(head) => Ok(payload),
        _ => Err(error!(InvalidInput, "an image's data URL must be in base64, as in `{example}`")),
    }
}

pub(super) fn decode(text: &str) -> Result<Vec<u8>> {
    let spaces = text.bytes().filter(u8::is_ascii_whitespace).count();
    // Padding may make this two bytes too many.
    check_bytes(((text.len() - spaces) as u64 * 3 / 4).saturating_sub(2))?;
    let text = if spaces == 0 { Cow::from(text) } else { text.split_ascii_whitespace().collect() };
    BASE64.decode(&*text).map_err(|error| error!(InvalidInput, "the image's base64 is not valid: {error}"))
}

pub(super) fn encode(format: Format, bytes: &[u8]) -> String {
    let mut url = format!("data:image/{};base64,", format.name().to_lowercase());
    BASE64.encode_string(bytes, &mut url);
    url
}
