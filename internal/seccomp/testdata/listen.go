// A Go listener tries MPTCP first, and must fall back to TCP.
package main

import (
	"fmt"
	"log"
	"net"
)

func main() {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	if _, err := net.Dial("tcp", l.Addr().String()); err != nil {
		log.Fatal(err)
	}
	fmt.Println("ok")
}
