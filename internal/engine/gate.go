package engine

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/xroce/xroce/ib"
	"github.com/xroce/xroce/internal/qp"
)

// A gate bounds what all the RC QPs to one peer have in flight. Each has a window,
// but thousands of windows overrun any receiver, and their rates are no help: a QP
// that sends once in a long while has forgotten its last cut. They also wait here,
// and not in a lane's line, where ACKs and repairs would be stuck behind them.
type gate struct {
	load    atomic.Int64 // in a receive ring's buffers
	waiting atomic.Bool

	mu   sync.Mutex
	line line
}

const (
	// gateLoad is half of an xroce peer's ring. The rest is for the last QP in, probes and ACKs.
	gateLoad = 1024
	// lapse is how long a QP's packets count after it last sent any, so that
	// those that get no answer do not shut the others out.
	lapse = 16 * time.Millisecond
)

// share is a QP's part in a gate, under the QP's lock.
type share struct {
	gate    *gate
	place   place // under gate.mu
	waiting bool
	granted int     // packets that it may send without waiting again
	load    int     // that it has added to the gate's
	until   qp.Time // when that lapses, or 0 if it has
}

// queueAtGate holds q's requests back, unless there is room for them or it is q's turn.
func (q *QP) queueAtGate() {
	s := &q.share
	if s.load == 0 { // or else it stays where it is counted
		s.gate = &q.peer.gate
	}
	switch g := s.gate; {
	case s.waiting, s.granted > 0:
	case !g.waiting.Load() && g.load.Load() < gateLoad:
		q.core.SetAdmission(qp.Free)
	case q.core.Demand() > 0:
		s.waiting = true
		q.core.SetAdmission(qp.Held)
		g.mu.Lock()
		defer g.mu.Unlock()
		g.line.add(&s.place, q)
		g.waiting.Store(true)
	}
}

// sent is told that so many more packets are in flight.
func (s *share) sent(now qp.Time, packets int) {
	if packets > 0 {
		s.granted, s.until = max(0, s.granted-packets), now.Add(lapse)
	}
}

func (s *share) expire(now qp.Time) {
	if now >= s.until {
		s.until = 0
	}
}

func (s *share) deadline() qp.Time {
	if s.load == 0 {
		return qp.Never
	}
	return s.until
}

// settleGate brings q's load up to date.
func (q *QP) settleGate() {
	s, load := &q.share, 0
	if s.granted > 0 {
		s.granted = min(s.granted, q.core.Demand())
	}
	if s.until != 0 {
		load = q.core.InFlight() + s.granted
	}
	if q.mtu == ib.MTU4096 {
		load *= 2
	}
	if load != s.load {
		s.gate.load.Add(int64(load - s.load))
		s.load = load
	}
}

// admit lets QPs in while there is room. Whoever has lowered g's load or joined
// its line calls it, holding no QP's lock.
func (g *gate) admit() {
	for g != nil && g.waiting.Load() && g.load.Load() < gateLoad {
		g.mu.Lock()
		q := g.line.next()
		g.waiting.Store(g.line.len > 0)
		g.mu.Unlock()
		if q == nil {
			return
		}
		q.mu.Lock()
		q.core.SetAdmission(qp.Admitted)
		s := &q.share
		s.waiting, s.granted, s.until = false, q.core.Demand(), q.e.now().Add(lapse)
		home := q.reschedule()
		q.mu.Unlock()
		home.nudge()
	}
}
