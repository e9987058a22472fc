//! A TLS 1.3 server (RFC 8446) that sends its messages one at a time, so that a test can leave some out.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use hikyaku_blackbox::PATIENCE;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use ring::{aead, agreement, digest, hmac};

const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;

fn hash(bytes: &[u8]) -> Vec<u8> {
    digest::digest(&digest::SHA256, bytes).as_ref().into()
}

fn mac(key: &[u8], bytes: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), bytes).as_ref().into()
}

/// The bytes, after their length as a number of `width` bytes.
fn vector(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes()[4 - width..], bytes].concat()
}

/// HKDF-Expand-Label, for at most one block.
fn expand(secret: &[u8], label: &str, context: &[u8], len: u8) -> Vec<u8> {
    let label = vector(1, format!("tls13 {label}").as_bytes());
    mac(secret, &[&[0, len], &label[..], &vector(1, context), &[1]].concat())[..len.into()].into()
}

/// The next secret of the key schedule.
fn advance(secret: &[u8], input: &[u8]) -> Vec<u8> {
    mac(&expand(secret, "derived", &hash(b""), 32), input)
}

pub struct Server {
    socket: TcpStream,
    certificate: Vec<u8>,
    private_key: Vec<u8>,
    transcript: Vec<u8>,
    handshake_secret: Vec<u8>,
    /// The secret with which it encrypts, and how many records it has sent with that.
    traffic: (Vec<u8>, u8),
}

impl Server {
    /// Answers a ClientHello with ServerHello and EncryptedExtensions.
    pub fn accept(listener: &TcpListener, certificate: Vec<u8>, private_key: Vec<u8>) -> Self {
        let socket = listener.accept().unwrap().0;
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let (transcript, handshake_secret, traffic) = Default::default();
        let mut server = Self { socket, certificate, private_key, transcript, handshake_secret, traffic };
        server.transcript = server.read_record();

        // An uncompressed P-256 point, after its group and its length.
        let share =
            server.transcript.windows(69).find(|bytes| bytes.starts_with(b"\0\x17\0\x41\x04")).unwrap();
        let theirs = agreement::UnparsedPublicKey::new(&agreement::ECDH_P256, share[4..].to_vec());
        let ours =
            agreement::EphemeralPrivateKey::generate(&agreement::ECDH_P256, &SystemRandom::new()).unwrap();
        let point = ours.compute_public_key().unwrap();
        let extensions = [b"\0\x2B\0\x02\x03\x04\0\x33\0\x45\0\x17\0\x41", point.as_ref()].concat();
        let hello = [&[3, 3][..], &[7; 32], b"\0\x13\x01\0", &vector(2, &extensions)].concat();
        let hello = [&[2], &vector(3, &hello)[..]].concat();
        server.send_record(HANDSHAKE, &hello);
        server.transcript.extend(hello);

        let early_secret = mac(&[0; 32], &[0; 32]);
        server.handshake_secret =
            agreement::agree_ephemeral(ours, &theirs, |shared| advance(&early_secret, shared)).unwrap();
        server.traffic = (expand(&server.handshake_secret, "s hs traffic", &hash(&server.transcript), 32), 0);
        server.send_message(8, &[0, 0]);
        server
    }

    pub fn certificate(&mut self) -> &mut Self {
        let entry = [vector(3, &self.certificate), vec![0, 0]].concat();
        self.send_message(11, &[vec![0], vector(3, &entry)].concat())
    }

    pub fn signature(&mut self) -> &mut Self {
        let random = SystemRandom::new();
        let key =
            EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &self.private_key, &random).unwrap();
        let text =
            [&[b' '; 64][..], b"TLS 1.3, server CertificateVerify\0", &hash(&self.transcript)].concat();
        self.send_message(15, &[vec![4, 3], vector(2, key.sign(&random, &text).unwrap().as_ref())].concat())
    }

    pub fn finished(&mut self) {
        self.send_message(20, &mac(&expand(&self.traffic.0, "finished", b"", 32), &hash(&self.transcript)));
        let master_secret = advance(&self.handshake_secret, &[0; 32]);
        self.traffic = (expand(&master_secret, "s ap traffic", &hash(&self.transcript), 32), 0);
    }

    /// Ends the handshake properly, and waits for the client's Finished and its CONNECT.
    pub fn complete(&mut self) -> &mut Self {
        self.certificate().signature().finished();
        (0..2).for_each(|_| _ = self.read_record());
        self
    }

    fn send_message(&mut self, kind: u8, body: &[u8]) -> &mut Self {
        let message = [vec![kind], vector(3, body)].concat();
        self.send_encrypted(&[&message[..], &[HANDSHAKE]].concat());
        self.transcript.extend(message);
        self
    }

    /// The last byte of `content` should be its type.
    pub fn send_encrypted(&mut self, content: &[u8]) {
        let (secret, count) = &mut self.traffic;
        let key = aead::UnboundKey::new(&aead::AES_128_GCM, &expand(secret, "key", b"", 16)).unwrap();
        let mut nonce = expand(secret, "iv", b"", 12);
        nonce[11] ^= *count;
        *count += 1;
        let nonce = aead::Nonce::try_assume_unique_for_key(&nonce).unwrap();
        let [high, low] = (content.len() as u16 + 16).to_be_bytes();
        let (header, mut body) = (aead::Aad::from([APPLICATION_DATA, 3, 3, high, low]), content.to_vec());
        aead::LessSafeKey::new(key).seal_in_place_append_tag(nonce, header, &mut body).unwrap();
        self.send_record(APPLICATION_DATA, &body);
    }

    pub fn send_record(&mut self, kind: u8, body: &[u8]) {
        self.socket.write_all(&[vec![kind, 3, 3], vector(2, body)].concat()).unwrap();
    }

    fn read_record(&mut self) -> Vec<u8> {
        let mut header = [0; 5];
        self.socket.read_exact(&mut header).unwrap();
        let mut body = vec![0; u16::from_be_bytes([header[3], header[4]]).into()];
        self.socket.read_exact(&mut body).unwrap();
        body
    }
}
