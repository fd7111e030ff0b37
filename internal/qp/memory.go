package qp

import (
	"encoding/binary"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/xroce/xroce/ib"
	"github.com/xroce/xroce/internal/wire"
)

// Memory is what stands behind a region. An access may be costly and may fail,
// so the transport makes one for a whole run of packets. Bounds are checked
// before the call.
type Memory interface {
	// Read returns the len(scratch) bytes at off: a view of the memory itself
	// where it can, or else scratch, filled.
	Read(off uint64, scratch []byte) ([]byte, error)
	// Write stores src at off, its last byte last: programs poll that byte.
	Write(off uint64, src Pieces) error
	// Atomic applies a to the 8 bytes at off and returns what they held.
	Atomic(off uint64, a Atomic) (uint64, error)
}

// ErrOwnerEnded is the error of [Memory] whose process has ended.
var ErrOwnerEnded = errors.New("the memory's process has ended")

// Atomic is one operation on a 64-bit word in the host's byte order.
type Atomic struct {
	Op               ib.Op // FetchAdd, CompareSwap or AtomicWrite
	Operand, Compare uint64
}

// Apply returns what a word that held old holds after a.
func (a Atomic) Apply(old uint64) uint64 {
	switch {
	case a.Op == ib.FetchAdd:
		return old + a.Operand
	case a.Op == ib.AtomicWrite, old == a.Compare:
		return a.Operand
	}
	return old
}

// Pieces is a byte string that lies in the payloads of consecutive packets.
type Pieces struct {
	head []byte // comes before the packets
	run  []wire.Packet
	n    int
}

// Len returns the number of bytes left.
func (p *Pieces) Len() int { return p.n }

// Next consumes and returns the next contiguous piece. Len must not be zero.
func (p *Pieces) Next() []byte { return p.take(p.n) }

func (p *Pieces) take(most int) []byte {
	for len(p.head) == 0 {
		p.head, p.run = p.run[0].Payload, p.run[1:]
	}
	piece := p.head[:min(most, len(p.head))]
	p.head, p.n = p.head[len(piece):], p.n-len(piece)
	return piece
}

// cut consumes and returns the first n bytes.
func (p *Pieces) cut(n int) Pieces {
	front := Pieces{p.head, p.run, n}
	if n == p.n {
		p.n = 0
		return front
	}
	for n > 0 {
		n -= len(p.take(n))
	}
	return front
}

// Bytes is [Memory] in this process.
type Bytes []byte

// Read implements [Memory].
func (b Bytes) Read(off uint64, scratch []byte) ([]byte, error) {
	return b[off:][:len(scratch)], nil
}

// Write implements [Memory].
func (b Bytes) Write(off uint64, src Pieces) error {
	for dst := b[off:]; src.Len() > 0; {
		piece := src.Next()
		if src.Len() > 0 {
			dst = dst[copy(dst, piece):]
			continue
		}
		last := copy(dst, piece[:len(piece)-1])
		storeFence()
		dst[last] = piece[last]
	}
	return nil
}

// storeFence keeps later stores behind earlier ones. amd64 does so by itself;
// elsewhere a read-modify-write is the only full barrier that Go offers.
func storeFence() {
	if runtime.GOARCH != "amd64" {
		var word atomic.Uint32
		word.Add(1)
	}
}

// misaligned serialises atomics on words that the processor cannot treat
// atomically, which happens when a region's iova and its slice are not aligned alike.
var misaligned sync.Mutex

// Atomic implements [Memory].
func (b Bytes) Atomic(off uint64, a Atomic) (uint64, error) {
	word := b[off:][:8]
	if p := unsafe.Pointer(&word[0]); uintptr(p)%8 == 0 {
		for {
			old := atomic.LoadUint64((*uint64)(p))
			if atomic.CompareAndSwapUint64((*uint64)(p), old, a.Apply(old)) {
				return old, nil
			}
		}
	}
	misaligned.Lock()
	defer misaligned.Unlock()
	old := binary.NativeEndian.Uint64(word)
	binary.NativeEndian.PutUint64(word, a.Apply(old))
	return old, nil
}
