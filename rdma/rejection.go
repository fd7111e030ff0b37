package rdma

import "github.com/xroce/xroce/ib"

// Rejection is the error for a connection that the peer refused. It has a [Reason]
// and the peer's private data. See [ib.Rejection].
type Rejection = ib.Rejection

// Reason is why a connection was rejected. See [ib.Reason].
type Reason = ib.Reason

// The reasons that xroce gives. Another peer may give others.
const (
	ReasonNoResources = ib.ReasonNoResources
	ReasonTimeout     = ib.ReasonTimeout
	ReasonUnsupported = ib.ReasonUnsupported
	ReasonUnknownID   = ib.ReasonUnknownID
	ReasonNoListener  = ib.ReasonNoListener
	ReasonTransport   = ib.ReasonTransport
	ReasonStale       = ib.ReasonStale
	ReasonAddress     = ib.ReasonAddress
	ReasonMTU         = ib.ReasonMTU
	ReasonConsumer    = ib.ReasonConsumer
)
