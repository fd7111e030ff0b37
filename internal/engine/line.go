package engine

// A line holds QPs in order of arrival. Each brings its own place, so joining allocates nothing.
type line struct {
	first, last *place
	len         int
}

type place struct {
	qp   *QP
	next *place
}

func (l *line) add(p *place, q *QP) {
	if p.qp = q; l.first == nil {
		l.first = p
	} else {
		l.last.next = p
	}
	l.last = p
	l.len++
}

// next takes the first QP, if any.
func (l *line) next() *QP {
	p := l.first
	if p == nil {
		return nil
	}
	l.first, p.next = p.next, nil
	l.len--
	return p.qp
}
