package daemon

import (
	"fmt"
	"io"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/ib"
	"github.com/xroce/xroce/internal/daemon/abi"
)

const (
	maxQueueDepth = 1 << 15
	maxCQDepth    = 1<<20 - 1
	maxGroups     = 128
)

// setQuotas lets a client have a sixteenth of the engine's objects, or less.
func (c *client) setQuotas() {
	c.spaces.quota = quota{"address spaces", 256}
	c.channels.quota = quota{"event channels", 4096}
	c.pds.quota = quota{"protection domains", 4096}
	c.mrs.quota = quota{"memory regions", 49152}
	c.mws.quota = quota{"memory windows", 16384}
	c.ahs.quota = quota{"address handles", 65536}
	c.cqs.quota = quota{"completion queues", 8192}
	c.srqs.quota = quota{"shared receive queues", 2048}
	c.pairs.quota = quota{"queue pairs", 8192}
	c.endpoints.quota = quota{"connection IDs", 16384}
}

type quota struct {
	kind  string
	limit uint32
}

func (q quota) exceeded() error {
	return fmt.Errorf("a client may have %d %s: %w", q.limit, q.kind, unix.ENOMEM)
}

func atMost(name string, value, limit uint32) error {
	if value > limit {
		return fmt.Errorf("%w: %s is %d, and must be at most %d", ib.ErrLimit, name, value, limit)
	}
	return nil
}

// A table holds a client's objects of one kind. A handle is an index, from 1.
type table[T any] struct {
	quota
	objects []*T
	free    []abi.Handle
}

func (t *table[T]) checkRoom() error {
	if len(t.free) == 0 && len(t.objects) == int(t.limit) {
		return t.exceeded()
	}
	return nil
}

// add enters an object, for which there must be room.
func (t *table[T]) add(object *T) abi.Handle {
	if n := len(t.free); n > 0 {
		h := t.free[n-1]
		t.free, t.objects[h-1] = t.free[:n-1], object
		return h
	}
	t.objects = append(t.objects, object)
	return abi.Handle(len(t.objects))
}

// make enters what build returns, if there is room.
func (t *table[T]) make(build func() (*T, error)) (h abi.Handle, object *T, err error) {
	if err = t.checkRoom(); err == nil {
		object, err = build()
	}
	if err != nil {
		return 0, nil, err
	}
	return t.add(object), object, nil
}

func (t *table[T]) find(h abi.Handle) *T {
	if h == 0 || int(h) > len(t.objects) {
		return nil
	}
	return t.objects[h-1]
}

func (t *table[T]) get(h abi.Handle) (*T, error) {
	if object := t.find(h); object != nil {
		return object, nil
	}
	return nil, fmt.Errorf("%w: none of the client's %s has the handle %d", ib.ErrInvalid, t.kind, h)
}

func (t *table[T]) remove(h abi.Handle) { t.objects[h-1], t.free = nil, append(t.free, h) }

// close removes an object whose Close method agrees.
func (t *table[T]) close(h abi.Handle) (result, error) {
	object, err := t.get(h)
	if err == nil {
		err = any(object).(io.Closer).Close()
	}
	if err == nil {
		t.remove(h)
	}
	return result{}, err
}

// each returns a function that destroys all of t's objects.
func each[T any](t *table[T], destroy func(abi.Handle) (result, error)) func() {
	return func() {
		for i, object := range t.objects {
			if object != nil {
				_, _ = destroy(abi.Handle(i + 1)) // nothing uses it any more
			}
		}
	}
}
