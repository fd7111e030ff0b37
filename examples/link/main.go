// Command link greets a LAN with a raw Ethernet frame three times, and prints
// the greetings that it hears. Run it as root on two hosts:
//
//	link eth0
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"slices"
	"time"

	"github.com/xroce/xroce/datapath"
)

const etherType = 0x88b5 // set aside for experiments

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: link IFACE")
	}
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(name string) error {
	iface, err := net.InterfaceByName(name)
	if err != nil {
		return err
	}
	link := datapath.NewLink(name, etherType)
	if err := link.Start(); err != nil {
		return err
	}
	defer link.Stop() //nolint:errcheck // the process is ending

	buffers := make([][128]byte, 16)
	for i := range buffers {
		if err := link.PostRecv(uint64(i), buffers[i][:]); err != nil {
			return err
		}
	}
	header := slices.Concat([]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}, iface.HardwareAddr, []byte{etherType >> 8, etherType & 0xff})
	for n := range 3 {
		if err := link.PostSend(0, header, []byte("hello "), fmt.Append(nil, n)); err != nil {
			return err
		}
		if err := listen(link, buffers); err != nil {
			return err
		}
	}
	fmt.Printf("%+v\n", link.Stats())
	return nil
}

// listen prints what arrives for a second.
func listen(link *datapath.Link, buffers [][128]byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	for completions := make([]datapath.Completion, 1); ; {
		if _, err := link.Wait(ctx, completions); errors.Is(err, context.DeadlineExceeded) {
			return nil
		} else if err != nil {
			return err
		}
		if c := completions[0]; c.Received {
			fmt.Printf("%v on VLAN %d says %q\n", c.SrcMAC, c.VLAN.ID, c.Frame[14:])
			if err := link.PostRecv(c.ID, buffers[c.ID][:]); err != nil {
				return err
			}
		}
	}
}
