package mad

import (
	"fmt"
	"time"
)

// Registration says which requests an agent serves.
type Registration struct {
	Class   Class
	Version uint8
	OUI     uint32   // needed in a vendor class, and 0 in any other
	Methods []Method // none, for an agent that only asks
	RMPP    RMPPMode
}

// Retry says how long to wait for an ACK or a response, and how often to try
// again without progress. A zero Timeout means 7 retries of 250 ms.
type Retry struct {
	Timeout time.Duration
	Count   int
}

// RMPPMode says who segments and reassembles an agent's messages.
type RMPPMode uint8

// The modes.
const (
	// NoRMPP is for a class that has none.
	NoRMPP RMPPMode = iota
	// ManagedRMPP has the device do it.
	ManagedRMPP
	// RawRMPP leaves it to the agent, which sees and writes every RMPP header,
	// and receives every MAD of its transactions whether or not one is awaited.
	RawRMPP
)

// RMPPStatus is why a transfer was stopped or aborted. It is an error.
type RMPPStatus uint8

// The one reason to stop, and the reasons to abort.
const (
	StopResources RMPPStatus = 1

	AbortTimeout RMPPStatus = 117 + iota
	AbortLength
	AbortSegment
	AbortType
	AbortWindow
	AbortSegmentTooBig
	AbortStatus
	AbortVersion
	AbortRetries
	AbortUnspecified
)

func (s RMPPStatus) Error() string {
	if s == StopResources {
		return "RMPP transfer stopped: the receiver's resources are exhausted"
	} else if s < AbortTimeout || s > AbortUnspecified {
		return fmt.Sprintf("RMPP transfer aborted with status %d", uint8(s))
	}
	return "RMPP transfer aborted: " + [...]string{
		"it took too long", "inconsistent length", "inconsistent first segment", "bad type", "window too small",
		"segment number too big", "illegal status", "unsupported version", "too many retries", "no reason given",
	}[s-AbortTimeout]
}
