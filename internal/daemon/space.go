package daemon

import (
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/ib"
	"github.com/xroce/xroce/internal/daemon/abi"
	"github.com/xroce/xroce/internal/qp"
)

// A space is a process's memory, reached through the /proc/PID/mem that the
// process opened itself. That needs no privilege, and is void after an exec.
type space struct {
	mu      sync.RWMutex
	fd      int // -1 once it has been removed, which its regions may outlive
	empty   atomic.Bool
	atomics *sync.Mutex
}

func (s *space) transfer(call uintptr, pieces []unix.Iovec, at uint64, n int) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	err := transfer(call, s.fd, pieces, at, n)
	if err != nil && s.ended() {
		return qp.ErrOwnerEnded
	}
	return err
}

// ended reports whether the process has. Its memory then reads as empty, and not as an error.
func (s *space) ended() bool {
	if n, err := unix.Pread(s.fd, make([]byte, 1), 0); n == 0 && err == nil {
		s.empty.Store(true)
	}
	return s.empty.Load()
}

func (c *client) removeSpace(h abi.Handle) (result, error) {
	s, err := c.spaces.get(h)
	if err != nil {
		return result{}, err
	}
	c.spaces.remove(h)
	c.give(spaceCost)
	s.mu.Lock()
	defer s.mu.Unlock()
	closeAll(s.fd)
	s.fd = -1
	return result{}, nil
}

func (c *client) addSpace(abi.Handle) (result, error) {
	// A server may fork for every request.
	for i, s := range c.spaces.objects {
		if s != nil && s.ended() {
			_, _ = c.removeSpace(abi.Handle(i + 1)) // it is there
		}
	}
	h, _, err := c.spaces.make(func() (*space, error) {
		if len(c.received) != 1 || !isProcessMemory(c.received[0]) {
			return nil, fmt.Errorf("%w: the command needs a descriptor of /proc/PID/mem", ib.ErrInvalid)
		} else if err := c.take(spaceCost); err != nil {
			return nil, err
		}
		s := &space{fd: c.received[0], atomics: &c.atomics}
		c.received = nil
		return s, nil
	})
	return result{handle: h}, err
}

// isProcessMemory guards against a file that would block us, or that would mean
// more for being written with our privileges. A name can be forged with a bind
// mount, but only this file has offsets with the top bit set.
func isProcessMemory(fd int) bool {
	var fs unix.Statfs_t
	name, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
	if !strings.HasSuffix(name, "/mem") || unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.PROC_SUPER_MAGIC {
		return false
	}
	at, err := unix.Seek(fd, math.MinInt64, 0)
	return err == nil && at == math.MinInt64
}

// foreign is qp.Memory in a space.
type foreign struct {
	*space
	base uint64
}

func (m foreign) Read(off uint64, scratch []byte) ([]byte, error) {
	return scratch, m.transfer(unix.SYS_PREADV, []unix.Iovec{piece(scratch)}, m.base+off, len(scratch))
}

func (m foreign) Write(off uint64, src qp.Pieces) error {
	var room [32]unix.Iovec
	for end := m.base + off + uint64(src.Len()); src.Len() > 0; {
		pieces, left := room[:0], src.Len()
		for src.Len() > 0 && len(pieces) < len(room)-1 {
			// The kernel copies one piece after another, each in any order.
			b := src.Next()
			if last := len(b) - 1; src.Len() == 0 && last > 0 {
				pieces, b = append(pieces, piece(b[:last])), b[last:]
			}
			pieces = append(pieces, piece(b))
		}
		if err := m.transfer(unix.SYS_PWRITEV, pieces, end-uint64(left), left-src.Len()); err != nil {
			return err
		}
	}
	return nil
}

func (m foreign) Atomic(off uint64, a qp.Atomic) (uint64, error) {
	m.atomics.Lock()
	defer m.atomics.Unlock()
	var word [8]byte
	if _, err := m.Read(off, word[:]); err != nil {
		return 0, err
	}
	old := binary.NativeEndian.Uint64(word[:])
	if a.Apply(old) == old {
		return old, nil // storing it again could undo a store of the owner's
	}
	binary.NativeEndian.PutUint64(word[:], a.Apply(old))
	return old, m.transfer(unix.SYS_PWRITEV, []unix.Iovec{piece(word[:])}, m.base+off, len(word))
}
