package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/xroce/xroce/ib"
	"github.com/xroce/xroce/internal/daemon/abi"
	"github.com/xroce/xroce/internal/qp"
)

func (c *client) allocPD(abi.Handle) (result, error) {
	h, _, err := c.pds.make(c.engine.NewPD)
	return result{handle: h}, err
}

func (c *client) registration(in *abi.Region) (*qp.PD, qp.Registration, error) {
	pd, noPD := c.pds.get(in.PD)
	space, noSpace := c.spaces.get(in.Space)
	access := in.Access &^ (optionalAccess | hugePages | zeroBased)
	r := qp.Registration{Memory: foreign{space, in.Addr}, IOVA: when(in.Access&zeroBased == 0, in.IOVA), Length: in.Length, Access: ib.Access(access)}
	switch {
	case access > math.MaxUint8:
		return nil, r, fmt.Errorf("%w: access bits %#x", errors.ErrUnsupported, access)
	case in.Addr > math.MaxInt64 || in.Length > math.MaxInt64-in.Addr:
		return nil, r, fmt.Errorf("%w: %d bytes at %#x are not a process's memory", ib.ErrInvalid, in.Length, in.Addr)
	}
	return pd, r, cmp.Or(noPD, noSpace)
}

func (c *client) regMR(_ abi.Handle, in *abi.Region) (result, error) {
	pd, r, err := c.registration(in)
	if err != nil {
		return result{}, err
	}
	h, mr, err := c.mrs.make(func() (*qp.MR, error) { return pd.Register(r) })
	if err != nil {
		return result{}, err
	}
	return result{h, uint32(mr.Key())}, nil
}

func (c *client) reregMR(h abi.Handle, in *abi.Region) (result, error) {
	mr, noMR := c.mrs.get(h)
	pd, r, err := c.registration(in)
	if err = cmp.Or(noMR, err); err != nil {
		return result{}, err
	}
	return result{}, mr.Reregister(pd, r)
}

func (c *client) allocMW(h abi.Handle, typ *uint32) (result, error) {
	pd, err := c.pds.get(h)
	if err != nil {
		return result{}, err
	} else if *typ != uint32(ib.WindowType1) && *typ != uint32(ib.WindowType2) {
		return result{}, fmt.Errorf("%w: memory window type %d", ib.ErrInvalid, *typ)
	}
	h, mw, err := c.mws.make(func() (*qp.MW, error) { return pd.NewMW(ib.WindowType(*typ)) })
	if err != nil {
		return result{}, err
	}
	return result{h, uint32(mw.Key())}, nil
}
