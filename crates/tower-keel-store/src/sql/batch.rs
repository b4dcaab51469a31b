//! Encodes several store operations as the rows of one statement.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use super::dialect::{Dialect, Param, Row};
use crate::error::StoreError;
use crate::outcome::Outcome;
use crate::record::{Claim, MAX_DURATION, Record, RecordId, Token};

/// A batch is padded to a power of two, so that a connection prepares only eight statements.
pub(super) const MAX_BATCH_SIZE: usize = 128;
const COLUMN_COUNT: usize = 7;
/// A claim fetches a larger outcome with a second operation, which counts against the batch's bytes.
const MAX_SMALL_OUTCOME_BYTES: usize = 16 << 10;
/// What that second operation counts as.
const LARGE_OUTCOME_ESTIMATE_BYTES: usize = 256 << 10;

/// A row with a null id, which the statement filters out.
const PADDING_ROW: [Param<'static>; COLUMN_COUNT] = [
    Param::Bytes(None),
    Param::Bytes(None),
    Param::Bool(false),
    Param::Integer(0),
    Param::Integer(0),
    Param::Bytes(None),
    Param::Integer(0),
];

/// A store operation. Each of the four sets a record's lease, expiry and outcome: a claim if there
/// is no live record, and the others if their token holds the record.
#[derive(Clone)]
pub(super) struct Operation {
    pub(super) id: RecordId,
    token: Token,
    pub(super) is_claim: bool,
    /// Time until the lease ends.
    lease_millis: i64,
    /// Time until the record expires.
    ttl_millis: i64,
    outcome: Option<Bytes>,
    pub(super) accepts_large_outcome: bool,
    pub(super) timeout: Duration,
}

pub(super) enum Reply {
    Written,
    /// Nothing was written. For a claim this is the live record, and otherwise the one it holds.
    Found(Record),
    /// The live record's outcome exceeds `MAX_SMALL_OUTCOME_BYTES`.
    OutcomeTooLarge,
    NoRow,
}

impl Operation {
    pub(super) fn renew(claim: &Claim) -> Self {
        Self {
            id: claim.id,
            token: claim.token,
            is_claim: false,
            lease_millis: claim.lease_millis(),
            ttl_millis: claim.lease_millis() + claim.retention_millis(),
            outcome: None,
            accepts_large_outcome: false,
            timeout: claim.timeout,
        }
    }

    pub(super) fn claim(claim: &Claim) -> Self {
        Self { is_claim: true, ..Self::renew(claim) }
    }

    pub(super) fn complete(claim: &Claim, outcome: &Outcome) -> Self {
        let ttl_millis = claim.retention_millis();
        Self { ttl_millis, outcome: Some(outcome.to_bytes()), ..Self::renew(claim) }
    }

    /// An expired record counts as absent, and the next sweep removes it.
    pub(super) fn release(claim: &Claim) -> Self {
        Self { ttl_millis: -(MAX_DURATION.as_millis() as i64), ..Self::renew(claim) }
    }

    /// The size of the outcome that it sends or fetches.
    pub(super) fn estimate_bytes(&self) -> usize {
        if self.accepts_large_outcome {
            LARGE_OUTCOME_ESTIMATE_BYTES
        } else {
            self.outcome.as_ref().map_or(0, Bytes::len)
        }
    }

    fn to_params(&self) -> [Param<'_>; COLUMN_COUNT] {
        let max_outcome_bytes =
            if self.accepts_large_outcome { i64::MAX } else { MAX_SMALL_OUTCOME_BYTES as i64 };
        [
            Param::Bytes(Some(self.id.as_bytes())),
            Param::Bytes(Some(self.token.as_bytes())),
            Param::Bool(self.is_claim),
            Param::Integer(self.lease_millis),
            Param::Integer(self.ttl_millis),
            Param::Bytes(self.outcome.as_deref()),
            Param::Integer(max_outcome_bytes),
        ]
    }

    /// Finds its reply among the `rows` of its batch, which are sorted by id.
    pub(super) fn find_reply(&self, rows: &[Row]) -> Result<Reply, StoreError> {
        let id = self.id.as_bytes().as_slice();
        let start = rows.partition_point(|row| *row.id < *id);
        let end = rows.partition_point(|row| *row.id <= *id);
        let rows = &rows[start..end];
        let written_row = rows.iter().find(|row| row.lease_ended.is_none());
        let Some(row) = written_row.or(rows.first()) else { return Ok(Reply::NoRow) };
        let token = Token::from_bytes(&row.token)?;
        if written_row.is_some() && token == self.token {
            return Ok(Reply::Written);
        }
        if row.outcome.as_ref().is_some_and(Vec::is_empty) && !self.accepts_large_outcome {
            return Ok(Reply::OutcomeTooLarge);
        }
        let lease_ended = row.lease_ended.unwrap_or(self.lease_millis == 0);
        let outcome = row.outcome.clone().map(Outcome::from_bytes);
        Ok(Reply::Found(Record::new(token, lease_ended, outcome)))
    }
}

/// One statement for each batch size.
pub(super) struct BatchStatements(Vec<Arc<str>>);

impl BatchStatements {
    /// `body` follows a `WITH` clause that defines the table `operation`.
    pub(super) fn new<DB: Dialect>(body: &str) -> Self {
        let format_row = |row_index| {
            let placeholders = (1..=COLUMN_COUNT)
                .map(|column| DB::format_placeholder(row_index * COLUMN_COUNT + column));
            format!("({})", placeholders.collect::<Vec<_>>().join(","))
        };
        let format_statement = |exponent| {
            let rows = (0..1_usize << exponent).map(format_row).collect::<Vec<_>>().join(",");
            let statement = format!(
                "WITH padded (id, token, is_claim, lease, ttl, outcome, max_outcome_bytes) \
                 AS (VALUES {rows}), operation AS (SELECT * FROM padded WHERE id IS NOT NULL){body}"
            );
            statement.into()
        };
        Self((0..=MAX_BATCH_SIZE.ilog2()).map(format_statement).collect())
    }

    /// `operations` have distinct ids.
    pub(super) fn bind<'a>(&self, operations: &[&'a Operation]) -> (SqlStr, Vec<Param<'a>>) {
        let row_count = operations.len().next_power_of_two();
        let rows = operations.iter().map(|operation| operation.to_params());
        let params = rows.chain(std::iter::repeat(PADDING_ROW)).take(row_count).flatten().collect();
        let statement = AssertSqlSafe(self.0[row_count.ilog2() as usize].clone());
        (statement.into_sql_str(), params)
    }
}
