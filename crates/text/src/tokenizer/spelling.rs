//! The bytes that each token stands for.

/// How a vocabulary writes bytes in the names of its tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Alphabet {
    /// GPT-2's: one printable character for each byte.
    ByteLevel,
    /// Text as it is, but `▁` for a space and `<0xAB>` for a lone byte.
    SentencePiece,
}

/// A token's name, by how it is to be read.
#[derive(Clone, Copy)]
pub enum Name<'a> {
    Piece(&'a str),
    /// Added after training, and not in the alphabet.
    Literal(&'a str),
    Control,
}

pub struct Spelling {
    bytes: Vec<u8>,
    /// Where each token's bytes start, and where the last one's end.
    bounds: Vec<usize>,
    /// Whether encoding puts a space before the text.
    pub leading_space: bool,
}

impl Spelling {
    pub fn new<'a>(
        names: impl Iterator<Item = Name<'a>>,
        alphabet: Alphabet,
        leading_space: bool,
    ) -> Self {
        let (mut bytes, mut bounds) = (vec![], vec![0]);
        for name in names {
            match (name, alphabet) {
                (Name::Control, _) => {}
                (Name::Piece(name) | Name::Literal(name), Alphabet::SentencePiece) => {
                    match lone_byte(name) {
                        Some(byte) => bytes.push(byte),
                        None => bytes.extend(name.replace('▁', " ").bytes()),
                    }
                }
                (Name::Piece(name), _) if name.chars().all(|char| byte_of(char).is_some()) => {
                    bytes.extend(name.chars().filter_map(byte_of));
                }
                (Name::Piece(name) | Name::Literal(name), _) => bytes.extend(name.bytes()),
            }
            bounds.push(bytes.len());
        }
        Self { bytes, bounds, leading_space }
    }

    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        match self.bounds.get(id as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }
}

fn lone_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Printable Latin-1 characters stand for themselves, and U+0100 onwards for the other bytes.
fn byte_of(char: char) -> Option<u8> {
    match u32::from(char) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
