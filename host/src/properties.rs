//! A message's MQTT 5 properties, decoded.

use hikyaku_core::codec::{self, property};

/// The MQTT 5 properties of a message (section 3.3.2.3).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// The Payload Format Indicator: 1 for UTF-8 text, and 0 for any bytes.
    pub payload_format: Option<u8>,
    /// The seconds of the message's lifetime that were left when it was sent.
    pub expiry_interval: Option<u32>,
    /// The Content Type, such as `application/json`.
    pub content_type: Option<String>,
    /// The topic on which the publisher expects a response.
    pub response_topic: Option<String>,
    /// What identifies the request to its publisher.
    pub correlation_data: Option<Vec<u8>>,
    /// Names and values, in order. A name may repeat.
    pub user_properties: Vec<(String, String)>,
}

impl Properties {
    pub(crate) fn decode(encoded: codec::Properties<'_>) -> Self {
        use property::Value::{Bytes, Number, Pair};
        let text = |bytes| Some(String::from_utf8_lossy(bytes).into_owned());
        let mut all = Self::default();
        for found in encoded.iter() {
            match found {
                (property::PAYLOAD_FORMAT, Number(format)) => all.payload_format = format.try_into().ok(),
                (property::MESSAGE_EXPIRY, Number(seconds)) => all.expiry_interval = Some(seconds),
                (property::CONTENT_TYPE, Bytes(kind)) => all.content_type = text(kind),
                (property::RESPONSE_TOPIC, Bytes(topic)) => all.response_topic = text(topic),
                (property::CORRELATION_DATA, Bytes(data)) => all.correlation_data = Some(data.into()),
                (_, Pair(name, value)) => all.user_properties.push((name.into(), value.into())),
                _ => {}
            }
        }
        all
    }
}
