//! The flags of a call's context, packed into one word.
//!
//! Every layer copies them at each poll. As separate fields they are written byte by byte and read
//! back as a word, which stalls the processor and triples the cost of a layer.

use super::{EndpointId, PreviousEndpoint, Priority};
use crate::error::Cause;

/// Zero is a call of normal priority with no flag set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ContextFlags(u64);

/// A bit field: its shift and its width in bits.
#[derive(Clone, Copy)]
pub(super) struct Field(u32, u32);

pub(super) const IS_INBOUND: Field = Field(0, 1);
pub(super) const IS_WITHDRAWN: Field = Field(1, 1);
const DEADLINE_CAUSE: Field = Field(2, 2);
const PRIORITY: Field = Field(4, 2);
const HAS_PREVIOUS_ENDPOINT: Field = Field(6, 1);
const MUST_STAY: Field = Field(7, 1);
pub(super) const RESENDS: Field = Field(8, 8);
const PREVIOUS_SET_ID: Field = Field(16, 16);
const PREVIOUS_ADDRESS_LOW: Field = Field(32, 16);
const PREVIOUS_ADDRESS_HIGH: Field = Field(48, 16);

impl ContextFlags {
    pub(super) const NONE: Self = Self(0);

    #[inline]
    pub(super) fn get(self, Field(shift, bits): Field) -> u16 {
        (self.0 >> shift & ((1 << bits) - 1)) as u16
    }

    #[inline]
    pub(super) fn with(self, Field(shift, bits): Field, value: u16) -> Self {
        Self(self.0 & !(((1 << bits) - 1) << shift) | u64::from(value) << shift)
    }

    #[inline]
    pub(super) fn priority(self) -> Priority {
        match self.get(PRIORITY) {
            0 => Priority::Normal,
            1 => Priority::Sheddable,
            _ => Priority::Critical,
        }
    }

    #[inline]
    pub(super) fn with_priority(self, priority: Priority) -> Self {
        self.with(
            PRIORITY,
            match priority {
                Priority::Normal => 0,
                Priority::Sheddable => 1,
                Priority::Critical => 2,
            },
        )
    }

    #[inline]
    pub(super) fn deadline_cause(self) -> Cause {
        match self.get(DEADLINE_CAUSE) {
            0 => Cause::Inherited,
            1 => Cause::Backend,
            _ => Cause::Request,
        }
    }

    #[inline]
    pub(super) fn with_deadline_cause(self, cause: Cause) -> Self {
        self.with(
            DEADLINE_CAUSE,
            match cause {
                Cause::Inherited => 0,
                Cause::Backend => 1,
                Cause::Request => 2,
            },
        )
    }

    pub(super) fn previous_endpoint(self) -> Option<PreviousEndpoint> {
        let address_id = u32::from(self.get(PREVIOUS_ADDRESS_HIGH)) << 16
            | u32::from(self.get(PREVIOUS_ADDRESS_LOW));
        let endpoint = EndpointId { set_id: self.get(PREVIOUS_SET_ID), address_id };
        (self.get(HAS_PREVIOUS_ENDPOINT) == 1)
            .then(|| PreviousEndpoint { endpoint, must_stay: self.get(MUST_STAY) == 1 })
    }

    pub(super) fn with_previous_endpoint(self, previous: Option<PreviousEndpoint>) -> Self {
        let Some(PreviousEndpoint { endpoint, must_stay }) = previous else {
            return self.with(HAS_PREVIOUS_ENDPOINT, 0);
        };
        let flags = self.with(HAS_PREVIOUS_ENDPOINT, 1).with(MUST_STAY, must_stay.into());
        flags
            .with(PREVIOUS_SET_ID, endpoint.set_id)
            .with(PREVIOUS_ADDRESS_LOW, endpoint.address_id as u16)
            .with(PREVIOUS_ADDRESS_HIGH, (endpoint.address_id >> 16) as u16)
    }
}
