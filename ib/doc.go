// Package ib is the vocabulary of InfiniBand verbs: the plain data that a program
// and a device hand each other. Package [github.com/xroce/xroce/rdma] has an alias
// for each name that a program needs, so read this one, and import that.
//
// Name the fields that you set: structures may gain more.
package ib

import (
	"errors"
	"fmt"
)

// The kinds of error. Each is returned wrapped, with the particulars.
var (
	ErrInvalid   = errors.New("invalid argument")
	ErrState     = errors.New("wrong state")
	ErrQueueFull = errors.New("work queue is full")
	ErrLimit     = errors.New("limit exceeded")
	ErrBusy      = errors.New("still in use")
	ErrClosed    = errors.New("closed")
	ErrOverrun   = errors.New("completion queue overrun")
)

// name returns the name of one value of an enumeration.
func name[T ~uint8](value T, names ...string) string {
	if int(value) < len(names) {
		return names[value]
	}
	return fmt.Sprintf("unknown (%d)", uint8(value))
}
