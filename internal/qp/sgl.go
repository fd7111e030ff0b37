package qp

import "github.com/xroce/xroce/ib"

// sgl is the local side of a message.
type sgl []ib.SGE

func (l sgl) length() (n uint64) {
	for i := range l {
		n += uint64(l[i].Length)
	}
	return n
}

// seek returns the list from the element that holds byte off, and where in
// that element the byte is.
func (l sgl) seek(off int) (sgl, int) {
	for off >= int(l[0].Length) {
		off, l = off-int(l[0].Length), l[1:]
	}
	return l, off
}

// gather returns len(scratch) bytes of the message from off on. They are valid
// until the region, which may be nil, is released.
func (q *QP) gather(l sgl, off int, scratch []byte) ([]byte, *region, bool) {
	for rest := scratch; len(rest) > 0; {
		l, off = l.seek(off)
		// Opening the whole element fails a bad one before any of it is sent.
		r, at := q.open(q.pd, l[0].Key, l[0].Addr, uint64(l[0].Length), 0)
		if r == nil {
			return nil, nil, false
		}
		n := min(len(rest), int(l[0].Length)-off)
		part, err := r.mem.Read(at+uint64(off), rest[:n])
		if err == nil && n == len(scratch) {
			return part, r, true
		}
		copy(rest, part)
		r.release()
		if err != nil {
			return nil, nil, false
		}
		rest, off = rest[n:], off+n
	}
	return scratch, nil, true
}

// scatter stores src in the message from off on. The list belongs to pd.
func (q *QP) scatter(pd *PD, l sgl, off int, src Pieces) fault {
	for src.Len() > 0 {
		l, off = l.seek(off)
		r, at := q.open(pd, l[0].Key, l[0].Addr, uint64(l[0].Length), ib.LocalWrite)
		if r == nil {
			return faultBuffer
		}
		n := min(src.Len(), int(l[0].Length)-off)
		err := r.mem.Write(at+uint64(off), src.cut(n))
		r.release()
		if err != nil {
			return memoryFault(err, faultBuffer)
		}
		off += n
	}
	return noFault
}
