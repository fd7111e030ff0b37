package rdma_test

import (
	"net/netip"
	"testing"
	"time"

	. "github.com/xroce/xroce/internal/rdmatest"
	"github.com/xroce/xroce/rdma"
)

// unanswered returns QPs that have each asked for a full window, of a QP that does not exist, and that never time out.
func unanswered(t *testing.T, n *Node, count int) (qps []*rdma.QP) {
	e := n.NewEnd(rdma.QPConfig{})
	nobody := e.Describe(home)
	Check(t, e.QP.Close())
	for range count {
		q := Must(n.PD.NewQP(rdma.QPConfig{SendCQ: e.CQ, SendDepth: 1}))
		Check(t, q.Connect(t.Context(), q.Describe(home), nobody, func(a *rdma.Attr) { a.Timeout = 0 }))
		qps = append(qps, q)
	}
	for _, q := range qps {
		Check(t, q.PostSend(rdma.SendWR{Op: rdma.Read, Local: e.Span(512 << 10)}))
	}
	return qps
}

func TestQPsToOnePeerShareAWindow(t *testing.T) {
	// So many are let in at a time, and count for so long. A slow machine only adds to that.
	const together, lapse, rounds = 4, 16 * time.Millisecond, 30
	a, b := loopbackPair(t)
	began := time.Now()
	qps := unanswered(t, a.Node, together*rounds)
	a.Do(rdma.SendWR{Op: rdma.Write, Local: a.Span(8), Remote: b.Remote()})
	for _, q := range qps {
		Eventually(t, "each QP to send", func() bool { return q.Info().InFlight == 128 })
	}
	if took := time.Since(began); took < rounds*lapse/2 {
		t.Errorf("all had sent after %v", took)
	}
}

func TestWaitingQPsMayBeClosedOrUsedAgain(t *testing.T) {
	n := Loopback(t, nil)
	qps, peer := unanswered(t, n, 1000), n.NewEnd(rdma.QPConfig{})
	last := qps[len(qps)-1]
	Eventually(t, "a line", func() bool { return last.Info().Stall != rdma.StallNone })
	Equal(t, "the last QP's stall", last.Info().Stall, rdma.StallWindow)

	Check(t, last.Modify(t.Context(), rdma.Attr{State: rdma.StateReset}, rdma.AttrState))
	Connect(&End{QP: last, Node: n}, peer, netip.IPv6Loopback(), netip.IPv6Loopback())
	for _, q := range qps[:len(qps)-1] {
		Check(t, q.Close())
	}
	Check(t, last.WriteAt(Context(t), []byte("again"), peer.Remote()))
	Same(t, "what it wrote", peer.Peek(5), []byte("again"))
}
