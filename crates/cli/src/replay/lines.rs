//! The numbered lines of a file, whatever its compression, encoding and line ends.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use ebbtide_settings::Bytes;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

pub const MAX_LINE_BYTES: usize = 64 << 10;
pub const MAX_LINES: u32 = ebbtide_ledger::recording::WHOLE_EVENTS;
/// Counted after decompression, since a small gzip file can hold any amount.
const MAX_TEXT_BYTES: u64 = 4 << 30;

/// Rows have the numbers of their lines, as in an editor or a spreadsheet.
pub fn row_name(line: u32) -> String {
    format!("row {line} (line {line} of the file)")
}

/// Up to `bytes` of a file's start, and the file with those still to be read.
pub fn peek(mut file: impl Read, bytes: usize) -> Result<(Vec<u8>, impl Read), String> {
    let mut start = Vec::new();
    (file.by_ref().take(bytes as u64).read_to_end(&mut start))
        .map_err(|error| format!("cannot read it: {error}"))?;
    Ok((start.clone(), Cursor::new(start).chain(file)))
}

pub struct Lines<'a> {
    text: Box<dyn BufRead + 'a>,
    compressed: bool,
    /// The current line, without its end.
    pub line: Vec<u8>,
    /// Its number, from 1.
    pub number: u32,
    text_bytes: u64,
    after_carriage_return: bool,
}

impl<'a> Lines<'a> {
    /// Goes by content and never seeks, so the file may have any name, or be a pipe.
    pub fn new(file: impl Read + 'a) -> Result<Self, String> {
        let (magic, file) = peek(file, 4)?;
        if let Some(kind) = foreign_format(&magic) {
            return Err(format!("it is {kind}; save it as .csv or .csv.gz"));
        }
        let compressed = magic.starts_with(b"\x1f\x8b");
        let bytes: Box<dyn Read> = if compressed {
            Box::new(MultiGzDecoder::new(file))
        } else {
            Box::new(file)
        };
        let text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes);
        Ok(Self {
            text: Box::new(BufReader::new(text)),
            compressed,
            line: Vec::new(),
            number: 0,
            text_bytes: 0,
            after_carriage_return: false,
        })
    }

    /// An error about the current line.
    pub fn error(&self, problem: String) -> String {
        format!("{}: {problem}", row_name(self.number))
    }

    /// Moves to the next line, if there is one.
    pub fn advance(&mut self) -> Result<bool, String> {
        self.number += 1;
        let found = self.read_line().map_err(|error| {
            self.error(if self.compressed {
                format!("the gzip data is cut short or damaged ({error})")
            } else {
                format!("cannot read it: {error}")
            })
        })?;
        self.text_bytes += self.line.len() as u64;
        let excess = if self.line.len() > MAX_LINE_BYTES {
            format!("a line may have {}", Bytes(MAX_LINE_BYTES as u64))
        } else if self.text_bytes > MAX_TEXT_BYTES {
            format!("a trace may have {} of text", Bytes(MAX_TEXT_BYTES))
        } else if found && self.number > MAX_LINES {
            format!("a trace may have {MAX_LINES} lines")
        } else {
            return Ok(found);
        };
        Err(self.error(format!("too long: {excess} at most")))
    }

    /// Reads up to LF, CRLF or CR, and gives up soon after the line is too long.
    fn read_line(&mut self) -> io::Result<bool> {
        self.line.clear();
        while self.line.len() <= MAX_LINE_BYTES {
            let buffer = self.text.fill_buf()?;
            if buffer.is_empty() {
                break;
            }
            if std::mem::take(&mut self.after_carriage_return) && buffer[0] == b'\n' {
                self.text.consume(1);
                continue;
            }
            let end = buffer.iter().position(|byte| b"\r\n".contains(byte));
            let taken = end.unwrap_or(buffer.len());
            self.line.extend_from_slice(&buffer[..taken]);
            if end.is_some() {
                self.after_carriage_return = buffer[taken] == b'\r';
                self.text.consume(taken + 1);
                return Ok(true);
            }
            self.text.consume(taken);
        }
        Ok(!self.line.is_empty())
    }
}

fn foreign_format(magic: &[u8]) -> Option<&'static str> {
    match magic {
        b"PK\x03\x04" => Some("a zip archive or a workbook"),
        b"\x28\xb5\x2f\xfd" => Some("compressed with zstd"),
        b"\xfd7zX" => Some("compressed with xz"),
        [b'B', b'Z', b'h', b'1'..=b'9'] => Some("compressed with bzip2"),
        _ => None,
    }
}
